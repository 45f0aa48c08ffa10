"""The pages of `afterword ui`. They reach memory only through `Memory` and the `afterword` command."""
