"""What a resume must not take away as it puts files back, and what it says where it cannot put one back."""

import errno
import os

import pytest

from resumable._loop.files import journal
from resumable._loop.files.repeat import RepeatedWrites

from .scripts import assert_same_result, start
from .test_files import assert_same_files, files, script

OTHER = "time.sleep(0.02); os.path.exists(out / '../resumed') and os.system(f'echo other > {out}/shared')"


def set_aside(folder):
    return [path.read_bytes() for path in folder.glob("run/.repeat-kept/*/*")]


def kill_in_the_repeat(body, folder):
    """As by SIGKILL: the journal stays as it is."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(journal.Journal, "put_back", lambda self, formers: None)
        patch.setattr(RepeatedWrites, "end", lambda self: self._stop() or [])
        assert start(body, folder / "run", 1).was_killed


WRITERS = {
    "open": "(out / f'{epoch}').write_text(str(score()))",
    "torch.save": "torch.save(score(), out / f'{epoch}')",
    "a copy": "(out / 'new').write_text(str(score())); shutil.copy2(out / 'new', out / f'{epoch}')",
}


@pytest.mark.parametrize("name", WRITERS)
def test_what_is_written_after_a_kill_in_the_repeat_stays(name, tmp_path):
    body = script(WRITERS[name] + "; tick()")
    start(body, tmp_path / "run", 9)
    former = files(tmp_path)["1"]
    kill_in_the_repeat(body, tmp_path)
    (tmp_path / "out" / "1").write_text("the user's")
    assert ".repeat-kept" in start(body, tmp_path / "run").warnings[0]
    assert files(tmp_path)["1"] == b"the user's" and set_aside(tmp_path) == [former]


def test_a_file_that_was_open_at_that_kill_is_put_back_and_what_it_held_is_kept(tmp_path):
    body = script("file = open(out / f'{epoch}', 'w'); print(score(), file=file); tick()", after="file.close()")
    start(body, tmp_path / "run", 9)
    former = files(tmp_path)["1"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(journal.Journal, "note_content", lambda self, path: None)
        kill_in_the_repeat(body, tmp_path)
    (tmp_path / "out" / "1").write_text("the user's")
    assert ".repeat-kept" in start(body, tmp_path / "run").warnings[0]
    assert files(tmp_path)["1"] == former and set_aside(tmp_path) == [b"the user's"]


@pytest.mark.parametrize("mode", ["w", "w+"])
def test_what_another_process_writes_after_the_repeat_has_stays(mode, tmp_path):
    body = script(f"if epoch == 1:\n    with open(out / 'shared', '{mode}') as file: file.write('ours')\n    {OTHER}")
    start(body, tmp_path / "run", 7)
    (tmp_path / "resumed").touch()
    assert ".repeat-kept" in start(body, tmp_path / "run").warnings[0]
    assert files(tmp_path) == {"shared": b"other\n"} and set_aside(tmp_path) == [b"ours"]


def test_a_folder_that_could_not_be_removed_is_not_copied(tmp_path):
    top = "os.makedirs(out / 'empty'); os.removedirs(out / 'empty'); assert len(list(out.glob('../*/.rep*/*/c*'))) == 0"
    assert_same_files(script(top, before="(out / 'large').touch()"), tmp_path)


@pytest.mark.parametrize("writer", ["shutil.copy2(out / 'new', name)", "os.replace(out / 'new', name)"])
def test_the_scripts_own_later_changes_are_not_taken_for_anothers(writer, tmp_path):
    top = f"name = out / str(epoch); name.touch(); torch.save(score(), out / 'new'); {writer}; os.utime(name, (1, 1))"
    assert_same_files(script(top), tmp_path)


def test_a_file_that_the_killed_run_had_pruned_is_there_to_be_pruned_again(tmp_path):
    body = script(
        "time.sleep(0.02); (out / f'{epoch}').write_text(str(score())); epoch and remove(out / f'{epoch - 1}')"
    )
    assert_same_files(body, tmp_path, kill_at=11, every_steps=6)


def test_the_killed_runs_later_file_is_not_fed_to_the_inner_loop_at_a_second_resume(tmp_path):
    body = script(
        "time.sleep(0.02); np.save(out / 'shard.npy', epoch)", inside="log.append(int(np.load(out / 'shard.npy')))"
    )
    start(body, tmp_path / "b" / "run", 10, every_steps=5)
    (newest,) = (path for path in tmp_path.glob("b/run/*.safetensors"))
    assert "step5" in newest.name and start(body, tmp_path / "b" / "run", 2).was_killed
    assert_same_result(start(body, tmp_path / "b" / "run"), start(body, tmp_path / "a" / "run"))


def test_a_resume_that_reads_what_an_unseen_writer_has_written_again_is_not_exact(tmp_path):
    top = "time.sleep(0.02); os.system(f'echo {score()} > {out}/labels')"
    body = script(top, inside="log.append((out / 'labels').read_text())")
    start(body, tmp_path / "run", 7)
    resumed = start(body, tmp_path / "run")
    assert not resumed.report.exact and "labels" in resumed.warnings[0]


def test_a_disk_without_room_for_a_copy_does_not_end_the_resume(tmp_path, monkeypatch):
    def no_room(source, target):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    body = script("(out / f'{epoch}').write_text(str(score()))")
    start(body, tmp_path / "b" / "run", 7)
    monkeypatch.setattr(journal, "_copy", no_room)
    resumed = start(body, tmp_path / "b" / "run")
    assert "No space left" in resumed.warnings[0]
    assert_same_result(resumed, start(body, tmp_path / "a" / "run"))


def test_an_archive_that_is_begun_anew_leaves_its_former_content(tmp_path):
    top = "import zipfile; file = zipfile.ZipFile(out / f'{epoch}.zip', 'w')"
    body = script(top, inside="file.writestr(str(score()), '')", after="file.close()")
    start(body, tmp_path / "run", 7, ignore="file").names["file"].close()
    former = files(tmp_path)["1.zip"]
    resumed = start(body, tmp_path / "run", ignore="file")
    assert ".repeat-kept" in resumed.warnings[0] and set_aside(tmp_path) == [former]
