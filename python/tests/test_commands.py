"""The commands as functions: their results, errors, messages and signals."""

import _thread
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from conftest import cli, noise, read_wav, write_wav

import consort

ENCODER = Path(__file__).parents[2] / "crates/recipes/tests/recipes/fixtures/wav2vec2"
ENDLESS = {"train.steps": 10**6, "checkpoint.every": 10**6}
on_unix = pytest.mark.skipif(os.name != "posix", reason="it needs ranks or process groups")


def wait_until(is_true):
    deadline = time.monotonic() + 120
    while not is_true():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def has_stepped(run):
    log = run / "metrics.jsonl"
    return log.exists() and '"loss"' in log.read_text()


def saved_steps(run):
    return [int(path.name[5:]) for path in run.glob("checkpoints/step-*")]


def test_a_run_has_its_metrics(run):
    assert (run.path.name, run.steps) == ("it's a run", 3)
    assert [record["step"] for record in run.log if record["event"] == "step"] == [1, 2, 3]
    assert run.last_checkpoint.is_dir() and run.best_checkpoint.is_dir()
    assert run.metrics["sdr"] == pytest.approx(consort.validate(run)["metrics"]["sdr"], abs=1e-6)


@on_unix
def test_two_devices_train_as_one_from_any_folder(run, songs, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "json.py").write_text("raise SystemExit(9)")
    settings = {"train.steps": np.int64(3)}
    two = consort.train(preset="demo", data=[songs / "train"], out="-a", devices=2, set=settings)
    assert (two.path, two.metrics) == (tmp_path / "-a", {})
    losses = [[record["loss"] for record in log if "loss" in record] for log in (run.log, two.log)]
    assert losses[1] == pytest.approx(losses[0], rel=1e-4)
    assert capsys.readouterr().err.count("devices: 2") == 1


def test_an_exception_has_the_commands_message(capsys, monkeypatch):
    with pytest.raises(consort.InputError) as caught:
        consort.train(preset="small", set={"train.stps": 1})
    result = cli("train", "--preset", "small", "--set", "train.stps=1")
    assert (result.returncode, result.stderr) == (2, f"error: {caught.value}\n")
    assert capsys.readouterr().err == ""
    monkeypatch.setenv("CLICOLOR_FORCE", "1")
    with pytest.raises(consort.InputError, match="(?s)^unexpected .* '--devics'.*'--devices'$"):
        consort.train(devics=2)


def test_a_tilde_is_the_home_folder(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ["HOME", "USERPROFILE"]:
        monkeypatch.setenv(name, str(tmp_path / "home"))
    consort.command("export", run, out="~/model.ckpt", overwrite=np.True_)
    assert [path.name for path in tmp_path.iterdir()] == ["home"]


def test_a_failed_run_is_no_input_error(songs, tmp_path):
    settings = {"train.steps": 200, "optimizer.lr": 1e30}
    with pytest.raises(consort.Error, match="NaN") as caught:
        consort.train(preset="demo", data=songs / "train", out=tmp_path, set=settings)
    assert not isinstance(caught.value, consort.InputError)


def test_a_notebook_shows_progress_and_its_interrupt_saves(songs, tmp_path, monkeypatch, capsys):
    def interrupt():
        wait_until(lambda: has_stepped(tmp_path))
        time.sleep(1)
        _thread.interrupt_main()

    monkeypatch.setitem(sys.modules, "ipykernel", sys)
    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        consort.train(preset="demo", data=songs / "train", out=tmp_path, set=ENDLESS)
    shown = capsys.readouterr().err
    assert any(" step " in line and "\n" not in line for line in shown.split("\r")[1:])
    step = max(saved_steps(tmp_path))
    assert step > 0
    assert consort.train(out=tmp_path, set={"train.steps": step + 1}).steps == step + 1


@on_unix
@pytest.mark.parametrize("ending", ["Ctrl-C", "Ctrl-C to the command", "the caller is killed"])
def test_two_devices_save_when_they_are_stopped(songs, tmp_path, ending):
    settings, data = ENDLESS, str(songs / "train")
    call = f"train(preset='demo', data={data!r}, out='.', devices=2, set={settings})"
    words = ["-c", f"import consort; consort.{call}"]
    if ending == "Ctrl-C to the command":
        words = ["-m", "consort", "train", "--preset=demo", f"--data={data}", "--out=."]
        words += ["--devices=2", *(f"--set={key}={value}" for key, value in settings.items())]
    process = subprocess.Popen(
        [sys.executable, *words],
        cwd=tmp_path,
        start_new_session=True,
        # A shell ignores SIGINT in its background jobs.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # noqa: PLW1509
    )
    try:
        wait_until(lambda: has_stepped(tmp_path))
        if ending == "the caller is killed":
            process.kill()
            wait_until(lambda: any(saved_steps(tmp_path)))
        else:
            os.killpg(process.pid, signal.SIGINT)
            assert process.wait(120) in (130, -signal.SIGINT)
            assert any(saved_steps(tmp_path))
    except BaseException:
        os.killpg(process.pid, signal.SIGKILL)
        raise
    finally:
        process.wait()


@pytest.fixture
def speech(tmp_path):
    clips = [f"{speaker}/{number}.wav" for speaker in "ab" for number in range(2)]
    for seed, clip in enumerate(clips):
        write_wav(tmp_path / "speech" / clip, noise(1, 24_000, seed), 16_000)
    (tmp_path / "speech/metadata.csv").write_text("".join(f"{clip}|- Hi.\n" for clip in clips))
    return tmp_path / "speech"


def test_speaking(speech, tmp_path):
    model = {"dim": 16, "depth": 1, "heads": 2, "dim_head": 8, "text_dim": 8}
    settings = {"train.steps": 1} | {f"model.{key}": value for key, value in model.items()}
    run = consort.train(preset="f5_tiny", data=speech, out=tmp_path / "run", set=settings)
    out = consort.speak(run, "- Hi.", seconds=1, steps=2, vocoder="none", out=tmp_path / "hi.wav")
    assert read_wav(out).shape[1] == pytest.approx(16_000, abs=256)


def test_transcribing(speech, tmp_path):
    listing = consort.transcribe(speech, whisper=ENCODER.with_name("whisper"), out=tmp_path / "set")
    assert listing.read_text().splitlines()[3] == "wavs/b-1-0001.wav|ab cab."


def test_converting(speech, tmp_path):
    store, clips = tmp_path / "store", [speech / "a", speech / "b"]
    consort.command("store", clips, encoder=ENCODER, layer=1, out=store)
    settings = {"train.steps": 1, "audio.segment_size": 1280, "batch.global": 2}
    settings |= {"model.upsample_initial_channel": 32, "model.discriminator_channels": 32}
    run = consort.train(preset="hifigan_small", data=store, out=tmp_path / "run", set=settings)
    out = consort.convert(run, speech / "a/0.wav", target=[store], out=tmp_path / "b.wav")
    assert read_wav(out).shape[1] == pytest.approx(24_000, abs=640)


def test_embedding(speech, tmp_path):
    settings = {"train.steps": 1, "data.chunk_size": 7040, "batch.global": 4, "batch.micro": 4}
    run = consort.train(preset="pase_small", data=speech, out=tmp_path / "run", set=settings)
    paths = consort.embed(run, speech / "a", out=tmp_path / "features")
    assert [(path.name, len(np.load(path))) for path in paths] == [("0.npy", 150), ("1.npy", 150)]
