"""`resumable rehearse`: kill a script after a checkpoint, resume it, and name what it has lost.

| File | Runs in | Job |
|---|---|---|
| `rehearsal`, `starts`, `processes` | The rehearsal | Start, watch and kill the script |
| `obstacles`, `judge`, `verdict` | The rehearsal | Turn the records into a verdict |
| `differences`, `causes`, `source`, `wording`, `names` | The rehearsal | Find, rank and tell what is lost |
| `warden`, `syscalls` | The script's parent | Judge each system call that changes a file, and adopt orphans |
| `boundary`, `files` | It and the script | The rule for files outside the scratch folder |
| `startup`, `guard`, `probe`, `recorder`, `window` | The script | See its files, steps and loaders, and record them |
| `journal`, `steps`, `views` | It and the rehearsal | The records: events, steps, and the state at a few moments |
| `in_process` | A test | `assert_resumes` |
"""
