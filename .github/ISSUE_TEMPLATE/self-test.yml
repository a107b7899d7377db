name: Send a self-test, or report a problem
description: Every machine's figures help, even if nothing is wrong.
body:
  - type: textarea
    id: selftest
    attributes:
      label: Your self-test
      description: >-
        In ComfyUI's menu, choose ROCm Ninodes > Run the self-test, and then Copy as text. Or run
        `python -m rocm_ninodes selftest` in the pack's folder, and paste the file ninodes-selftest.md.
        It holds no user name, path or prompt. If it does not run, say what happens.
    validations:
      required: true
  - type: textarea
    id: problem
    attributes:
      label: What went wrong, if anything
      description: >-
        Say what you did and what you expected. The text of ROCm Report helps. Read it first: it holds your nodes'
        titles and ComfyUI's warnings, which may name your files and folders.
