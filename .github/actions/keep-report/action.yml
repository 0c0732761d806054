name: Keep the report
description: Compare the run with the last green one on main, summarise it, and upload it.

inputs:
  name:
    description: Tells this job's baseline and artifact from another's.
    required: true

runs:
  using: composite
  steps:
    - uses: actions/cache/restore@v5
      with:
        path: baseline.json
        key: baseline-${{ inputs.name }}-${{ github.sha }}
        restore-keys: baseline-${{ inputs.name }}-
    - name: Summarise
      shell: bash
      # The journal is what a killed run leaves; with neither file, no case ran.
      # Exit codes 1 and 2 are the verdict, which the step that ran the cases has given already.
      run: |
        if [ -e reports/results.json ] || [ -e reports/journal.jsonl ]; then
          options=()
          if [ -e baseline.json ]; then options+=(--baseline baseline.json); fi
          .venv/bin/gradharness report reports "${options[@]}" || [ $? -le 2 ]
          cat reports/summary.md >> "$GITHUB_STEP_SUMMARY"
          cp reports/results.json baseline.json
        fi
    - if: always()
      uses: actions/upload-artifact@v6
      with:
        name: report-${{ inputs.name }}
        path: reports/
    - if: job.status == 'success' && github.ref == 'refs/heads/main'
      uses: actions/cache/save@v5
      with:
        path: baseline.json
        key: baseline-${{ inputs.name }}-${{ github.sha }}
