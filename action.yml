name: normcheck
description: Check a neural network's accuracy and latency, on the runner or in your lab.
branding:
  icon: check-circle
  color: green

inputs:
  model:
    description: A file, a test folder, a URL or hf://owner/repo/path.
  file:
    description: A job file, in place of `model`.
  targets:
    description: Targets, separated by spaces or lines. With `file`, they replace the file's.
  args:
    description: More flags. Quotes group words; nothing is expanded.
  url:
    description: The service. Without it, or NORMCHECK_URL, the job runs on the runner.
  token:
    description: A token with the role `submit`.
  baseline:
    description: A branch, commit or job to compare answers and latency with. Needs the service.
  project:
    description: The service's project for the job. Without it, the repository's name.
  extras:
    description: The runtimes to install beside OpenVINO, such as `cpu,opencv`.
    default: cpu
  install:
    description: With `false`, the `normcheck` on the PATH is used.
    default: "true"

outputs:
  verdict:
    description: pass, measured, fail or inconclusive. Empty after bad input or with no service.
    value: ${{ steps.check.outputs.verdict }}
  reports:
    description: A folder with job.json, junit.xml, summary.md, runs.csv and any reproducers.
    value: ${{ steps.check.outputs.reports }}

runs:
  using: composite
  steps:
    - id: python
      if: inputs.install == 'true'
      uses: actions/setup-python@v5
      with:
        python-version: "3.12"
        # The caller's later steps keep their own Python.
        update-environment: false

    - id: install
      if: inputs.install == 'true'
      shell: bash
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
        EXTRAS: ${{ inputs.extras }}
      run: |
        # This Python looks for its shared library where a hosted runner has it. A self-hosted one has it elsewhere.
        libraries=${PYTHON%/bin/*}/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
        export LD_LIBRARY_PATH=$libraries
        echo "libraries=$libraries" >> "$GITHUB_OUTPUT"
        "$PYTHON" -m venv "$RUNNER_TEMP/normcheck-venv"
        "$RUNNER_TEMP/normcheck-venv/bin/pip" install --quiet "$GITHUB_ACTION_PATH${EXTRAS:+[$EXTRAS]}"
        echo "program=$RUNNER_TEMP/normcheck-venv/bin/normcheck" >> "$GITHUB_OUTPUT"

    # Inputs arrive as variables, so that a branch's or a file's name is never read as shell.
    - id: check
      shell: bash
      env:
        PROGRAM: ${{ steps.install.outputs.program }}
        LIBRARIES: ${{ steps.install.outputs.libraries }}
        INPUT_MODEL: ${{ inputs.model }}
        INPUT_FILE: ${{ inputs.file }}
        INPUT_TARGETS: ${{ inputs.targets }}
        INPUT_ARGS: ${{ inputs.args }}
        INPUT_URL: ${{ inputs.url }}
        INPUT_TOKEN: ${{ inputs.token }}
        INPUT_BASELINE: ${{ inputs.baseline }}
        INPUT_PROJECT: ${{ inputs.project }}
      run: |
        set -o noglob
        reports=$(mktemp -d "$RUNNER_TEMP/normcheck-XXXXXX")
        echo "reports=$reports" >> "$GITHUB_OUTPUT"
        export NORMCHECK_URL=${INPUT_URL:-$NORMCHECK_URL} NORMCHECK_TOKEN=${INPUT_TOKEN:-$NORMCHECK_TOKEN}

        if [ -n "$NORMCHECK_URL" ]; then words=(submit); else words=(run); fi
        if [ -n "$INPUT_FILE" ]; then words+=(--file "$INPUT_FILE"); fi
        if [ -n "$INPUT_BASELINE" ]; then words+=(--baseline "$INPUT_BASELINE"); fi
        if [ -n "$INPUT_PROJECT" ]; then words+=(--project "$INPUT_PROJECT"); fi
        for target in $INPUT_TARGETS; do words+=(--target "$target"); done
        if [ -n "${INPUT_ARGS//[[:space:]]/}" ]; then
          # Through a file, so that an unmatched quote stops the step and drops no limit.
          printf '%s\n' "$INPUT_ARGS" | xargs printf '%s\0' > "$reports/args"
          while IFS= read -r -d '' word; do words+=("$word"); done < "$reports/args"
          rm "$reports/args"
        fi
        words+=(--json "$reports/job.json" --junit "$reports/junit.xml" --markdown "$reports/summary.md")
        words+=(--csv "$reports/runs.csv" --reproducers "$reports/reproducers")
        if [ -n "$INPUT_MODEL" ]; then words+=(-- "$INPUT_MODEL"); fi

        if [ -n "$LIBRARIES" ]; then export LD_LIBRARY_PATH=$LIBRARIES; fi
        status=0
        "${PROGRAM:-normcheck}" "${words[@]}" || status=$?
        if [ -f "$reports/summary.md" ]; then
          cat "$reports/summary.md" >> "$GITHUB_STEP_SUMMARY"
          echo "verdict=$(sed -n '1s/.* //p' "$reports/summary.md")" >> "$GITHUB_OUTPUT"
        fi
        exit "$status"
