"""`resumable rehearse`: kill a script after a checkpoint, resume it, and name what it has lost.

| File | Runs in | Job |
|---|---|---|
| `rehearsal`, `starts`, `processes` | The rehearsal | Start, watch and kill the script |
| `obstacles`, `judge`, `verdict` | The rehearsal | Turn the records into a verdict |
| `differences`, `causes`, `source`, `wording`, `names` | The rehearsal | Find, rank and tell what is lost |
| `startup`, `guard`, `probe`, `recorder`, `window` | The script | See its files, steps and loaders, and record them |
| `journal`, `steps`, `views` | Both | The records: events, steps, and the state at a few moments |
| `in_process` | A test | `assert_resumes` |
"""
