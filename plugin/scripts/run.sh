#!/bin/sh
# Runs Afterword for the plug-in. The argument is `mcp`, or the name of a hook's event.

missing="Afterword's plug-in cannot find the afterword command. Install it, then run: afterword setup claude-code"

# pipx and uv install programs in ~/.local/bin, which is not on the PATH of an app that was started from the desktop.
PATH="$PATH:$HOME/.local/bin"
program=$(command -v afterword)

if [ "$1" = mcp ]; then
    [ -n "$program" ] && exec "$program" mcp
    echo "$missing" >&2
    exit 1
fi

# If the settings have Afterword's hooks too, those do the work, so that nothing is stored or injected twice.
if grep -Eqs '"command" *: *"([^"]|\\")*afterword([^"]|\\")* hook claude-code' \
    "${CLAUDE_CONFIG_DIR:-$HOME/.claude}/settings.json" \
    "$CLAUDE_PROJECT_DIR/.claude/settings.json" "$CLAUDE_PROJECT_DIR/.claude/settings.local.json"; then
    cat >/dev/null
    exit 0
fi

[ -n "$program" ] && exec "$program" hook claude-code
cat >/dev/null
if [ "$1" = SessionStart ]; then
    printf '{"systemMessage": "%s"}\n' "$missing"
fi
