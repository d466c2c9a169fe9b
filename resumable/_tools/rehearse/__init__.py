"""`resumable rehearse`: kill a script after a checkpoint, resume it, and name what it has lost.

| File | Runs in | Job |
|---|---|---|
| `rehearsal`, `starts`, `processes` | The rehearsal | Start, watch and kill the script |
| `judge`, `causes`, `source`, `verdict` | The rehearsal | Turn the records into a verdict |
| `startup`, `guard`, `probe`, `recorder` | The script | See its files, steps and loaders, and record them |
| `journal`, `steps`, `views` | Both | The records: events, steps, and the state at a few moments |
"""
