"""`resumable rehearse`: kill a script after a checkpoint, resume it, and name what it has lost.

| File | Runs in | Job |
|---|---|---|
| `rehearsal`, `starts`, `processes` | The rehearsal | Start, watch and kill the script |
| `obstacles`, `judge`, `verdict` | The rehearsal | Turn the records into a verdict |
| `differences`, `causes`, `source`, `wording`, `names` | The rehearsal | Find, rank and tell what is lost |
| `warden`, `syscalls` | The script's parent | Judge each change of a file and each connection, and adopt orphans |
| `boundary`, `files`, `servers` | It and the script | The rules for files outside the scratch folder, and for servers |
| `startup`, `guard`, `outlets` | The script | Judge its files, requests and programs |
| `probe`, `recorder`, `window` | The script | See its steps and loaders, and record them |
| `journal`, `steps`, `views` | It and the rehearsal | The records: events, steps, and the state at a few moments |
| `in_process` | A test | `assert_resumes` |
"""
