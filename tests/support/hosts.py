"""Set up and run the real coding agents, each against a stand-in for its model."""

import json
import os
import subprocess
from pathlib import Path

from support import transcripts as t
from support.programs import host_program, npm_program, path_with_node


def write_settings(name, text):
    path = Path.home() / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def trust_codex_s_hooks():
    """Record trust as /hooks does, with the keys and hashes that the real Codex gives."""
    requests = [
        {"id": 1, "method": "initialize", "params": {"clientInfo": {"name": "test", "version": "1"}}},
        {"method": "initialized"},
        {"id": 2, "method": "hooks/list", "params": {"cwds": [str(Path.cwd())]}},
    ]
    command = [host_program("codex"), "app-server", "--disable", "plugins", "-c", "analytics.enabled=false"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        print(t.as_lines(requests), end="", file=server.stdin, flush=True)
        answer = next(each for each in map(json.loads, server.stdout) if each.get("id") == 2)
        server.kill()
    with (Path.home() / ".codex/config.toml").open("a") as config:
        for hook in answer["result"]["data"][0]["hooks"]:
            config.write(f'\n[hooks.state."{hook["key"]}"]\ntrusted_hash = "{hook["currentHash"]}"\n')


def run_program(*command, **variables):
    options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": 180}
    done = subprocess.run(command, env=os.environ | variables, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def run_gemini(url, prompt):
    command = [npm_program("gemini"), "--model", "gemini-2.5-flash", "--yolo", "--prompt", prompt]
    run_program(
        *command,
        GEMINI_API_KEY="stand-in",
        GOOGLE_GEMINI_BASE_URL=url,
        GEMINI_CLI_TRUST_WORKSPACE="true",
        PATH=path_with_node(),
    )


def run_copilot(url, prompt):
    variables = {"COPILOT_MODEL": "stand-in", "COPILOT_OFFLINE": "true", "COPILOT_AUTO_UPDATE": "false"}
    variables["PATH"] = path_with_node()
    run_program(npm_program("copilot"), "--allow-all", "-p", prompt, COPILOT_PROVIDER_BASE_URL=f"{url}/v1", **variables)


QUIET_GEMINI = {
    "security": {"auth": {"selectedType": "gemini-api-key"}},
    "privacy": {"usageStatisticsEnabled": False},
    "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
}


def use_stand_in_for_codex(url):
    write_settings(
        ".codex/config.toml",
        'model_provider = "gateway"\ncheck_for_update_on_startup = false\nanalytics.enabled = false\n'
        f'[model_providers.gateway]\nname = "gateway"\nbase_url = "{url}"\n',
    )
