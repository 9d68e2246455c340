"""`kvfuse cache`."""

import json
import shutil

import pytest

from fixtures.exports import export
from kvfuse.store import places
from tests.support.api.mock_hub import REPOSITORY

RELEASED = "HuggingFaceTB-SmolLM2-135M-Instruct-0123456789abcdef"  # as 11f114e named an entry


@pytest.fixture
def listed(command):
    def entries(*options):
        status, out, err = command("cache", "--json", *options)
        assert status == 0, err
        return {entry["name"]: entry for entry in json.loads(out)["entries"]}

    return entries


@pytest.fixture
def released(store_root):
    return shutil.copytree(export("genai-fp32"), store_root / "models" / RELEASED)


def test_an_empty_store(command, store_root):
    assert command("cache").out == f"0 entries, 0.0 MB, in {store_root}\n"
    assert command("cache", "--clear").status == 0
    assert not store_root.exists()


def test_it_says_where_each_entry_came_from(hub, generate, command, listed, stored, released):
    generate(REPOSITORY, "--dtype=fp16")
    _, made = stored()
    entry, earlier = listed()[made.name], listed()[RELEASED]
    assert (entry["model"], entry["commit"], entry["form"]) == (REPOSITORY, hub.first, "fp16")
    assert entry["bytes"] == sum(file.stat().st_size for file in made.iterdir())
    assert (entry["path"], entry["is_outdated"], earlier["is_outdated"]) == (str(made), False, True)
    assert f"MB  {REPOSITORY} at {hub.first[:7]}, fp16\n" in command("cache").out


def test_removing_by_any_name(hub, generate, listed, stored, released, versions):
    generate()
    generate(REPOSITORY, "--dtype=fp32")
    generate(versions[1].folder)
    generate(export("genai-fp32"))
    assert len(listed("--remove", REPOSITORY)) == 2
    assert len(listed("--remove", versions[1].folder, "--remove", export("genai-fp32"))) == 2
    assert stored() == [released]
    assert [*listed("--remove", RELEASED)] == [RELEASED]
    assert stored() == []
    assert generate().out == versions[0].text


@pytest.mark.parametrize("name", ["absent", "", "..", "models", "."])
def test_an_unknown_name_removes_nothing(command, released, name):
    status, _, err = command("cache", "--remove", RELEASED, "--remove", name)
    assert (status, "has no entry" in err, released.exists()) == (1, True, True)


def test_pruning(generate, listed, stored, released, versions, monkeypatch):
    generate(versions[0].folder)
    monkeypatch.setattr(places, "code_digest", lambda: "newer")
    generate(versions[1].folder)
    assert len(listed("--prune")) == 2
    assert (len(stored()), "(once" in generate(versions[1].folder).err) == (1, False)


def test_clearing_takes_only_what_is_kvfuses(listed, stored, released, store_root, tmp_path):
    moved = shutil.copytree(released, tmp_path / "other disk")
    (store_root / "models" / f"linked-{'0' * 16}").symlink_to(moved)
    for name in ("models/mine", "kernels", "notes"):
        (store_root / name).mkdir()
    (released / ".origin.json").write_text('{"model": 1, "commit": 2, "form": 3, "code": 4}')
    assert len(listed("--clear")) == 3
    assert {file.name for file in store_root.rglob("*")} == {"models", "mine", "notes"}
    assert (moved / "model.onnx").exists()


def test_clearing_tells_small_files_from_the_users(listed, store_root):
    digest, mine = "0123456789abcdef", store_root / "kernels/mine.hip"
    for name in (f"checks/{digest}", f"graphs/graph-{digest}", f"kernels/{digest}.hip", mine):
        (store_root / name).parent.mkdir(parents=True, exist_ok=True)
        (store_root / name).touch()
    assert ({*listed("--clear")}, mine.exists()) == ({"checks", "graphs"}, True)
    mine.unlink()
    assert [*listed("--clear")] == ["kernels"]
