# Every setting, with its default. Copy what you change to ~/.afterword/config.yml.
# A variable in brackets overrides the setting. A value of ${NAME} is read from the environment.

memory:
  backend: "off"              # off, local, hindsight or a plug-in's name [AFTERWORD_BACKEND]
  exclude: []                 # folders or globs where memory is off; the variable adds to them [AFTERWORD_EXCLUDE]
  secretPatterns: []          # regular expressions for more secrets, such as ['MRN-\d+']; groups choose what to mask
  autoRecall: true            # recall for prompts, without being asked
  autoRetain: true            # capture turns
  readCommits: true           # keep the repository's commit messages searchable; see docs/branches.md
  retainEveryNTurns: 3        # how often captured turns are processed; each is on disk at once, a user's on the server
  recallEveryTurn:            # recall for later prompts too; if unset, hooks do and before_turn does not
  recallBudget: mid           # low, mid or high
  recallMaxTokens: 1024       # the most that one recall adds to a prompt; if you set it, it caps direct calls too
  recallContextTurns: 1       # turns in an automatic query, the prompt included
  recallMaxQueryChars: 800    # a longer prompt keeps its two ends; 0 for no limit
  recallDeadlineMs: 3000      # how long a turn waits for memory
  closeDeadlineMs: 3000       # how long closing waits for delivery

# The local backend.
memories:
  # What writes the briefing: claude-code[:MODEL], codex[:MODEL], "command:PROGRAM ARGS", URL#MODEL, a .gguf path,
  # or hf:OWNER/REPO/FILE.gguf. `extractive` and `none` both mean no model.
  model: extractive           # [AFTERWORD_MODEL]
  profile: coding             # or assistant: what is worth a note, and the briefing's headings
  modelUrl:                   # an OpenAI-compatible server; `model` is then a name on it [AFTERWORD_MODEL_URL]
  modelApiKey:                # sent only to the model's URL that it is set with [AFTERWORD_MODEL_API_KEY]
  contextWindow:              # the model's window in tokens; unset, it depends on the engine (docs/models.md)
  modelTimeoutSeconds: 300    # for one request to a server or a program
  maxCallsPerRun: 500         # model calls in one consolidation; the next run goes on from there
  maxCallsPerDay: 200         # for a model that may cost money or quota, over all projects
  maxSecondsPerRun: 1800
  stage1LeaseSeconds: 120     # how long a run waits for another that is asking the model about the project
  stage1RetryDelaySeconds: 120  # the pause before background work asks a failed model again; it doubles
  maxRawMemoriesForGlobal: 200  # how many of the latest sessions feed MEMORY.md; search covers all
  digestMaxChars: 8000
  summaryInjectionTokenLimit: 3300  # the size of the briefing; about 9,400 characters
  embeddingModel: Xenova/all-MiniLM-L6-v2  # a hub NAME[@commit], a folder, or none [AFTERWORD_EMBEDDING_MODEL]

hindsight:
  apiUrl: http://localhost:8888  # [HINDSIGHT_API_URL]
  apiToken:                   # sent only to the URL that it is set with [HINDSIGHT_API_TOKEN]
  bankId: afterword           # [HINDSIGHT_BANK_ID]
  bankIdPrefix:               # makes the bank PREFIX-BANK
  dynamicBankId: false        # name the bank AGENT::PROJECT instead [HINDSIGHT_DYNAMIC_BANK_ID]
  agentName: afterword        # [HINDSIGHT_AGENT_NAME]
  scoping: per-project-tagged # (or tagged), per-project, or global [HINDSIGHT_SCOPING]
  shareWith:                  # omp, claude-code, codex, opencode or coding-agent: use its bank and tags
  bankMission:                # steers reflect; unset leaves the bank's own alone [HINDSIGHT_BANK_MISSION]
  retainMission:              # steers the server's extraction
  retainMode: full-session    # or last-turn (or chunked) [HINDSIGHT_RETAIN_MODE]
  retainOverlapTurns: 2       # with last-turn, how many earlier turns the server's extractor is shown
  retainContext: afterword    # tells the server where an item came from
  recallTypes: [world, experience]  # and observation; empty for all
  mentalModelsEnabled: true   # show the bank's mental models in the briefing
  mentalModelMaxRenderChars: 16000
  requestTimeoutMs: 30000     # [HINDSIGHT_REQUEST_TIMEOUT_MS]
  recallTimeoutMs: 30000      # [HINDSIGHT_RECALL_TIMEOUT_MS]
  retainTimeoutMs: 60000      # [HINDSIGHT_RETAIN_TIMEOUT_MS]
  reflectTimeoutMs: 120000    # [HINDSIGHT_REFLECT_TIMEOUT_MS]
  debug: false                # log each request's route, status and time, never its content [HINDSIGHT_DEBUG]
  # While hindsight is live, each of these overrides the setting of the same name under `memory`.
  autoRecall:                 # [HINDSIGHT_AUTO_RECALL]
  autoRetain:                 # [HINDSIGHT_AUTO_RETAIN]
  retainEveryNTurns:          # [HINDSIGHT_RETAIN_EVERY_N_TURNS]
  recallBudget:               # [HINDSIGHT_RECALL_BUDGET]
  recallMaxTokens:            # [HINDSIGHT_RECALL_MAX_TOKENS]
  recallContextTurns:         # [HINDSIGHT_RECALL_CONTEXT_TURNS]
  recallMaxQueryChars:        # [HINDSIGHT_RECALL_MAX_QUERY_CHARS]
