"""Moving memories in bulk: between backends, through an export, and out of transcripts."""
