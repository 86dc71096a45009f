"""No secret is stored or printed, and someone else's checkpoint reaches neither the network nor the environment."""

import base64
import json
import shutil
import sys
import threading
import zipfile
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import fsspec
import numpy as np
import pytest
import torch
import yaml
from launching import Run, assert_same_run, command, forked, start_forked, train
from logging_in import Encoder, Service, proof
from probes import probe

import samestep
from samestep import redact
from samestep.commands import scale, verify
from samestep.data.images.listing import Listing
from samestep.data.storage import shared
from samestep.errors import UserError

MARK = "pl4nted"  # in every secret
KEY, NEW_KEY, PASSWORD, BEARER = (f"{name}-{MARK}-x" for name in ("key", "newkey", "password", "bearer"))
LITERAL = f"data.options.password={PASSWORD}"
MODULE = [
    *("task=lightning", "model._target_=logging_in.Module", "data._target_=logging_in.Data"),
    *("model.options.api_key=${oc.env:KEY}", f"model.options.tracker=https://me:url-{MARK}@tracker.invalid/v1"),
    *("data.options.headers.Authorization='Bearer ${oc.env:PLAIN}'", "trainer.max_epochs=2", LITERAL),
]
STOP = probe("Fault", action="SIGTERM", step=1, once=True)


@pytest.fixture(autouse=True)
def private(tmp_path, monkeypatch):
    """All that a command writes lies in tmp_path, where it is searched."""
    for name in ("XDG_STATE_HOME", "XDG_CACHE_HOME", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    for name, value in {"KEY": KEY, "PLAIN": BEARER, "WORK_IN": str(tmp_path)}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(redact, "learnt", {})
    monkeypatch.setattr(redact, "ambient", {})


@pytest.fixture
def server(tables):
    """Serves its `content` to whoever has its `password`, as a login or as a signature."""
    state = SimpleNamespace(password=PASSWORD, requests=0, content=(tables / "train.csv").read_bytes())

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            state.requests += 1
            login = "Basic " + base64.b64encode(f"me:{state.password}".encode()).decode()
            if self.headers["Authorization"] != login and not self.path.endswith(f"Signature={state.password}"):
                return self.send_error(403)
            first, _, last = self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")
            content = state.content + (self.path.partition("?")[0].encode() if ".png" in self.path else b"")
            body = content[int(first) : int(last) + 1 if last else None]
            self.send_response(206 if "Range" in self.headers else 200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as listening:
        threading.Thread(target=listening.serve_forever, daemon=True).start()
        state.bare = f"http://127.0.0.1:{listening.server_port}/train.csv"
        state.url = lambda: state.bare.replace("//", f"//me:{state.password}@")
        yield state
        listening.shutdown()


def leaks(folder, *runs):
    """The files, members of archives and outputs that hold a secret."""
    contents = {f"output {number}: {run.output}": run.output.encode() for number, run in enumerate(runs)}
    for path in folder.rglob("*"):
        contents[str(path)] = bytes(path.relative_to(folder)) + (path.read_bytes() if path.is_file() else b"")
        if path.is_file() and zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                contents |= {f"{path}:{name}": archive.read(name) for name in archive.namelist()}
    forms = [MARK.encode(encoding) for encoding in ("utf-8", "utf-32-le")]  # NumPy's texts are the second.
    return [name for name, content in contents.items() if any(form in content for form in forms)]


def edited(run, path, **sections):
    saved = run.checkpoint()
    for name, values in sections.items():
        saved["samestep"]["config"][name] |= values
    torch.save(saved, path)
    return path


def test_what_is_a_secret():
    innocent = {
        **{"max_new_tokens": 128, "micro_batch_tokens": "auto", "tokenizer": "bert-base", "pad_token": "padding"},
        **{"eos_token": "<|endoftext|>", "new_token": "[ENTITY]", "token": True, "use_auth_token": None},
        **{"label_key": "layer4_output", "key": "image", "password_file": "/etc/pw", "first_pass": "forward"},
        **{"label2id": {"secret": 0, "password": 1}, "author": "someone", "prompt": "Say the password: please"},
        **{"target_token": "positive", "first_token": "cls_pooled", "use_auth": "optional", "auth": "basic"},
        **{"cache_key": "resnet50v2imagenet1k", "table": "github://myorg:reviews2024@main/data/train.csv"},
        "urls": ["abfs://box@me.dfs.core.windows.net/a", "http://host:80/me@home?page=2&", "sftp://me@host/a"],
    }
    secret = [
        "password",
        "db_pass",
        "apiKey",
        "X-Api-Key",
        "hf_token",
        "token",
        "client_secret",
        "aws_secret_access_key",
    ]
    settings = innocent | dict.fromkeys(secret, "hunter2") | {"openai_key": "sk-a1B2c3D4e5F6g7H8i9", "passwd": 123456}
    settings |= {"credentials": {"_target_": "my.Login", "user": "me", "codes": ["a"]}}
    settings["source"] = "host=db;Password=swordfish7;port=5"
    redact.learn(settings)
    hidden = dict.fromkeys([*secret, "openai_key", "passwd"], "***")
    hidden["credentials"] = {"_target_": "my.Login", "user": "***", "codes": ["***"]}
    hidden["source"] = "host=db;Password=***;port=5"
    assert redact.stored(settings) == innocent | hidden


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("sftp://me:pw@host:22/a", "sftp://host:22/a"),
        ("s3://AKIA:a/b+c@bucket/a", "s3://bucket/a"),
        ("ftp://me@mail.org:p@ss@host/a", "ftp://host/a"),
        ("redis://:pw@host", "redis://host"),
        ("https://ghp_abc@host/a", "https://host/a"),
        ("zip://a.csv::https://me:pw@host/a.zip", "zip://a.csv::https://host/a.zip"),
        ("https://host/a.csv?X-Amz-Date=1&X-Amz-Signature=ab", "https://host/a.csv"),
        ("https://host/a?sv=1&sig=a%2Fb", "https://host/a"),
        ("https://host/a?id=5&access_token=abcdefgh", "https://host/a?id=5"),
        ("[https://a:b@one/x?sig=1,https://c:d@two/y]", "[https://one/x,https://two/y]"),
    ],
)
def test_a_url_loses_its_credentials(url, shown):
    assert redact.stored({"root": url}) == {"root": shown}
    assert str(UserError(f"cannot read {url}: 403. See {url}.")) == f"cannot read {shown}: 403. See {shown}."


@pytest.mark.parametrize("password", [f"2024,{MARK}", f"{MARK} horse", f"a@b {MARK}"])
@pytest.mark.parametrize("chain", ["", "simplecache::", "zip://a.csv::"])
def test_a_value_that_is_one_url_may_have_any_password(chain, password):
    settings = {"root": f"{chain}sftp://bob:{password}@host/d"}
    redact.learn(settings)
    assert redact.stored(settings) == {"root": f"{chain}sftp://host/d"}
    assert MARK not in redact.text(f"cannot read {settings['root']}: 403")


def test_the_environment_rewrites_no_innocent_setting(monkeypatch):
    random = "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"
    monkeypatch.setenv("BUILD_REPOSITORY_URI", "https://jsmith42@example.invalid/team/repo.git")
    monkeypatch.setenv("DATABASE_URL", "postgresql://jsmith42:jsmith42@localhost/dev")
    monkeypatch.setenv("BROKER_URL", "amqp://me:reviews2024@localhost")
    monkeypatch.setenv("DB_PASSWORD", "bert-base-2024")
    monkeypatch.setenv("HF_TOKEN", random)
    innocent = {"name": "/x/home/jsmith42/bert", "hub": "jsmith42/bert-base-2024", "root": "data/reviews2024"}
    innocent["vocabulary"] = "/x/summer2024/words.txt"
    redact.learn_environment()
    redact.learn({"password": "summer2024"})
    assert redact.stored(innocent) == innocent
    assert redact.stored({"flags": f"-t {random}"}) == {"flags": "-t ${oc.env:HF_TOKEN}"}
    assert redact.text("/home/jsmith42: reviews2024 or bert-base-2024?") == "/home/jsmith42: *** or ***?"


def test_any_token_is_a_secret_if_it_is_random_or_from_the_environment():
    redact.learn({"shop_token": "${oc.env:PLAIN}"})
    settings = {"shop_token": BEARER, "bank_token": "9f86d081884c7d659a2feaa0c55ad015"}
    assert redact.stored(settings) == {"shop_token": "${oc.env:PLAIN}", "bank_token": "***"}


def test_numbers_are_printed():
    line = "loss_per_token=2.3457 (token=1.25e-03) {'secret': 0.912345, 'n': 3} pass=0.5"
    assert redact.text(line) == line


def test_a_sweep_over_a_secret_is_refused(tmp_path):
    run = forked("train", "-m", *MODULE, f"{LITERAL},{NEW_KEY}", "seed=1,2", "hydra.sweep.dir=sweep")
    assert run.code == 2 and "data.options.password holds a secret" in run.last_line and not leaks(tmp_path, run)


def test_an_object_is_copied_without_its_secret():
    redact.learn({"password": "training"})
    given = {"service": Service("abc"), "encoder": Encoder(" training".strip()), "layer": torch.nn.Linear(1, 1)}
    kept = redact.stored(given)
    assert kept["service"] == Service("***") and kept["encoder"].login == {"user": "me", "password": "***"}
    assert kept["encoder"].training and kept["encoder"].weight is given["encoder"].weight
    assert kept["layer"] is given["layer"] and given["encoder"].login["password"] == "training"


def test_a_module_with_masks_and_with_secrets_in_objects_trains_and_is_exported(tmp_path):
    parts = [
        *("model.options.service._target_=logging_in.Service", "model.options.service.api_key=${oc.env:KEY}"),
        *("model.options.encoder._target_=logging_in.Encoder", "model.options.encoder.password=${oc.env:PLAIN}"),
    ]
    run = forked("train", *MODULE, "model._target_=logging_in.Masked", *parts, path=tmp_path / "run").ok()
    exported = forked("export", f"ckpt_path={run.path}", "output=export", "trust_checkpoint=true").ok()
    saved = torch.load(tmp_path / "export/model.ckpt", weights_only=False)
    assert saved["hyper_parameters"]["service"] == Service("${oc.env:KEY}")
    assert saved["state_dict"]["causal"][0, 1] == saved["state_dict"]["banned"][1] == -torch.inf
    assert not leaks(tmp_path, run, exported) and not (run.path / ".ranks/arrays").exists()


def test_signed_names_of_images_are_private_and_a_new_signature_changes_none(tmp_path):
    def lasting(*names):
        return Listing("", np.array(names), *[np.array([])] * 5).lasting_names().tobytes()

    plain = [b"cat/1.png", b"https://host/2.png"]
    assert lasting(*plain) == lasting(plain[0], plain[1] + b"?Expires=1&Signature=ab") == np.array(plain).tobytes()
    shared.share_in(tmp_path)
    try:
        shared.compute_once("list", lambda: {"names": np.array([MARK])})
        assert leaks(tmp_path) and [path.stat().st_mode & 0o777 for path in tmp_path.iterdir()] == [0o700]
    finally:
        shared.stop_sharing(tmp_path)
    assert not leaks(tmp_path)


def test_a_module_gets_its_secrets_and_nothing_keeps_them(tmp_path, monkeypatch):
    run_dir = tmp_path / "run"
    stopped = forked("train", *MODULE, STOP, path=run_dir)
    assert stopped.code == 75 and proof(KEY) in stopped.output and proof(PASSWORD) in stopped.output, stopped.output
    config = yaml.safe_load((run_dir / "config.yaml").read_text())
    assert config["model"]["options"] == {"api_key": "${oc.env:KEY}", "tracker": "https://tracker.invalid/v1"}
    assert config["data"]["options"] == {"password": "***", "headers": {"Authorization": "Bearer ${oc.env:PLAIN}"}}

    monkeypatch.setenv("KEY", NEW_KEY)
    resumed = forked("train", *MODULE, STOP, f"{LITERAL}-rotated", path=run_dir).ok()
    assert "resumed at step" in resumed.output and proof(NEW_KEY) in resumed.output and "changes" not in resumed.result
    scored = forked("eval", f"ckpt_path={run_dir}", path=tmp_path / "eval").ok()
    assert proof(NEW_KEY) in scored.output and "warning: data.options.password is a secret" in scored.output
    assert scored.result["val_loss"] == resumed.result["val_loss"]
    predicted = forked("predict", f"ckpt_path={run_dir}", "output=rows.csv", LITERAL).ok()
    assert proof(PASSWORD) in predicted.output and "is a secret" not in predicted.output
    exported = forked("export", f"ckpt_path={run_dir}", "output=export").ok()
    assert torch.load(tmp_path / "export/model.ckpt")["hyper_parameters"]["pad_token"] == "<pad>"
    assert not leaks(tmp_path, stopped, resumed, scored, predicted, exported)


@pytest.mark.slow
def test_the_other_commands_and_their_errors_show_none(tmp_path):
    failed = forked("train", *MODULE, "model.options.fail=true", path=tmp_path / "failed", ranks=2)
    assert failed.code == 1 and "the service refused ***" in failed.result["error"]
    runs = [
        forked("preview", *MODULE).ok(),
        forked("doctor", *MODULE).ok(),
        forked("report", tmp_path / "failed").ok(),
        forked("train", *MODULE, "--cfg", "job", "--resolve").ok(),
        forked("train", f"model.options={{password:{PASSWORD},oops"),
        forked("train", f"init_from=s3://me:{PASSWORD}@bucket/a"),
        forked("train", "-m", LITERAL, "hydra.sweep.dir=runs/${hydra.job.override_dirname}"),
        forked("train", "cluster=slurm", f"cluster.setup=['export HF_TOKEN={KEY}']"),
        forked("train", *MODULE, "data.options.password=***"),
    ]
    assert [run.code for run in runs[-5:]] == [2] * 5 and "Export it before you submit" in runs[-2].output
    assert "stands for a secret that was not stored" in runs[-1].last_line
    assert not leaks(tmp_path, failed, *runs)


@pytest.mark.slow
@pytest.mark.parametrize("tool", [scale, verify])
def test_trial_runs_keep_none(tool, tmp_path, monkeypatch):
    """Their runs are real, but forked."""
    monkeypatch.setattr(tool, "start", start_forked)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # scale sets it.
    assert tool.main([*MODULE, "trainer.devices=1", "trainer.max_steps=4", f"run_dir={tmp_path / 'runs'}"], None) == 0
    assert list(tmp_path.glob("runs/*/config.yaml")) and not leaks(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("logger", ["csv", "mlflow", "wandb"])
def test_no_logger_gets_one(logger, tmp_path):
    env = {"MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db?password=mlflow-{MARK}", "WANDB_MODE": "offline"}
    run = forked("train", *MODULE, f"logger={logger}", path=tmp_path / "run", env=env, main=_as_a_command).ok()
    kept = [path for path in tmp_path.rglob("*") if path.suffix in (".db", ".wandb") or path.name == "hparams.yaml"]
    assert any(b"${oc.env:KEY}" in path.read_bytes() for path in kept)
    assert not leaks(tmp_path, run)


def _as_a_command(arguments):
    """W&B records sys.argv."""
    sys.argv = ["samestep", *arguments]
    samestep.main()


@pytest.mark.slow
def test_a_sweep_hands_them_to_its_ranks_and_keeps_none(tmp_path):
    sweep = ["-m", *MODULE, "seed=1", "logger=none", "hydra.sweep.dir=sweep"]
    first = command(*sweep, cwd=tmp_path).ok()
    assert proof(KEY) in first.output and proof(PASSWORD) in first.output
    again = forked("train", *sweep, f"{LITERAL}-rotated", env={"KEY": NEW_KEY}).ok()
    assert "job 0 has already finished" in again.output
    assert "data.options.password=***" in (tmp_path / "sweep/summary.csv").read_text()
    assert not leaks(tmp_path, first, again)


@pytest.mark.slow
def test_slurm_gets_them_in_the_environment_alone(tmp_path, monkeypatch):
    """The stand-in for sbatch runs the job's script at once, with the environment that it was called in."""
    programs = {
        "sbatch": 'SLURM_JOB_ID=7 bash -c "$(cat $1); touch ended" &>/dev/null & echo Submitted batch job 7',
        "srun": 'while [ "${1#-}" != "$1" ]; do [ $1 = --unbuffered ] || shift; shift; done; "$@" > job.out 2>&1',
        "squeue": "[ ! -e run/.submitit -o -e ended ] || echo 7",
        "sinfo": "",
        "scontrol": "",
    }
    for name, script in programs.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{script}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    run = forked("train", *MODULE, "cluster=slurm", "logger=none", path=tmp_path / "run").ok()
    assert run.result["status"] == "finished" and list(tmp_path.glob("run/.submitit/*_submitted.pkl"))
    assert proof(KEY) in (tmp_path / "job.out").read_text() and proof(PASSWORD) in (tmp_path / "job.out").read_text()
    assert not leaks(tmp_path, run)


def test_data_behind_a_password_resumes_and_is_fetched_only_if_named_again(text, tables, server, tmp_path):
    job = [*text, "logger=none", "trainer.log_every_n_steps=1", STOP]
    stopped = forked("train", *job, f"data.root={server.url()}", path=tmp_path / "run")
    assert stopped.code == 75, stopped.output
    server.password = NEW_KEY
    run = forked("train", *job, f"data.root={server.url()}", path=tmp_path / "run").ok()
    assert_same_run(run, train(tmp_path / "local", *text, f"data.root={tables / 'train.csv'}").ok())

    checkpoint, server.requests = f"ckpt_path={run.path / 'checkpoints/last.ckpt'}", 0
    refused = forked("eval", checkpoint)
    assert refused.code == 2 and f"names data.root={server.bare}" in refused.last_line
    assert samestep.load(run.path).predict(["w1"]) and not server.requests
    scored = forked("eval", checkpoint, f"data.root={server.url()}", path=tmp_path / "eval").ok()
    assert scored.result["val/loss"] == run.result["val/loss"]
    predicted = forked("predict", checkpoint, f"input={server.url()}", "output=rows.csv").ok()
    assert not leaks(tmp_path, stopped, run, refused, scored, predicted)


@pytest.mark.slow
def test_a_table_at_a_signed_url(text, server, tmp_path):
    job = [*text, "trainer.max_epochs=1", f"data.root={server.bare}?Expires=1&Signature={PASSWORD}"]
    run = forked("train", *job, path=tmp_path / "run").ok()
    server.password = NEW_KEY
    again = forked("train", *job, f"data.root={server.bare}?Expires=2&Signature={NEW_KEY}", path=run.path).ok()
    assert "has already finished" in again.output and not leaks(tmp_path, run, again)


@pytest.mark.slow
def test_images_at_signed_urls_resume_with_new_signatures(image, folders, server, tmp_path):
    server.content = next(folders.rglob("*.png")).read_bytes()
    table, run_dir = tmp_path / "data/train.csv", tmp_path / "run"
    table.parent.mkdir()
    job = [*image, f"data.root={table.parent}", "data.global_batch_size=4", "data.val_fraction=0.25"]
    for epochs, server.password in enumerate([PASSWORD, NEW_KEY], 1):
        rows = [f"{server.bare[:-9]}{n}.png?Signature={server.password},{'ab'[n % 2]}" for n in range(8)]
        table.write_text("\n".join(["image,label", *rows]))
        run = forked("train", *job, f"trainer.max_epochs={epochs}", path=run_dir).ok()
        table.unlink()
        assert not leaks(tmp_path, run)
    assert "resumed at step" in run.output


def _with_a_vault(arguments):
    """vault://me:PASSWORD@host/PATH is the local PATH."""
    local = fsspec.filesystem("file")

    class Vault(fsspec.AbstractFileSystem):
        protocol, root_marker = "vault", "/"
        ls, info, cat_file = local.ls, local.info, local.cat_file

        @classmethod
        def _strip_protocol(cls, path):
            assert "://" not in path or MARK in path, "not logged in"
            return path.rpartition("@host")[2].rstrip("/")

    fsspec.register_implementation("vault", Vault)
    samestep.main(arguments)


@pytest.mark.slow
def test_images_behind_a_password_leave_none_in_caches_shards_or_predictions(image, folders, tmp_path):
    vault = partial(forked, main=_with_a_vault)
    root, run_dir = f"vault://me:{PASSWORD}@host{folders}", tmp_path / "run"
    job = [*image, f"data.root={root}", "data.cache_dir=cache", "trainer.max_epochs=1"]
    runs = [
        vault("train", *job, path=run_dir).ok(),
        vault("train", *job, f"data.root={root.replace(PASSWORD, NEW_KEY)}", "trainer.max_epochs=2", path=run_dir).ok(),
        vault("eval", f"ckpt_path={run_dir}", f"data.root={root}").ok(),
        vault("predict", f"ckpt_path={run_dir}", f"input={root}/val", "output=rows.csv").ok(),
        vault("shard", f"input={root}", "output=shards", "shard.workers=1").ok(),
        vault("train", *job, f"data.root=vault://me:{PASSWORD}@host{tmp_path}/shards", path=tmp_path / "packed").ok(),
    ]
    assert "resumed at step 3" in runs[1].output and not leaks(tmp_path, *runs)


@pytest.mark.slow
def test_an_image_models_export_names_the_variable(folders, tmp_path):
    job = ["model._target_=logging_in.classifier", MODULE[3], f"data.root={folders}", "data.image_size=16"]
    run = forked("train", *job, "trainer.max_steps=1", path=tmp_path / "run").ok()
    exported = forked("export", f"ckpt_path={run.path}", "output=export").ok()
    assert json.loads((tmp_path / "export/config.json").read_text())["options"] == {"api_key": "${oc.env:KEY}"}
    assert not leaks(tmp_path, run, exported)


@pytest.fixture
def trained(tmp_path):
    return forked("train", *MODULE, "logger=none", path=tmp_path / "run").ok()


@pytest.mark.slow
def test_someone_elses_checkpoint_reads_neither_the_environment_nor_a_url(trained, server, tmp_path):
    def opened(*more, **sections):
        sections = {"model": {"options": {"api_key": "none"}}} | sections
        return forked("eval", f"ckpt_path={edited(trained, tmp_path / 'theirs.ckpt', **sections)}", *more)

    reads = {"options": {"api_key": "${oc.env:KEY}"}}
    blind = opened(model=reads).ok()
    assert proof("***") in blind.output and proof(KEY) not in blind.output and "trust_checkpoint" in blind.output
    assert proof(KEY) in opened("trust_checkpoint=true", model=reads).ok().output
    nested = opened(model={"options": {"api_key": "${oc.${a}:KEY}", "a": "env"}})
    assert nested.code == 2 and "could read your environment" in nested.last_line
    for key, sections in {
        "model.options.hook": {"model": {"options": {"api_key": "none", "hook": [{"to": server.url()}]}}},
        "data.val_files": {"data": {"val_files": [f"simplecache::{server.url()}"]}},
    }.items():
        refused = opened(**sections)
        assert refused.code == 2 and f"Repeat {key} on the command line" in refused.last_line
        assert MARK not in refused.output and not server.requests


@pytest.mark.slow
def test_a_run_that_stored_its_secrets_goes_on_and_passes_them_on_no_further(trained, tmp_path):
    """As releases up to e5e2943 wrote it, with a secret in its history too."""
    old = shutil.move(trained.path, tmp_path / "old")
    saved, config = Run(0, "", old).checkpoint(), yaml.safe_load((old / "config.yaml").read_text())
    changes = [{"step": 1, "what": "model.options.api_key", "was": f"first-{MARK}", "now": f"old-{MARK}"}]
    for values in (saved["samestep"]["config"], config):
        values["model"]["options"]["api_key"] = values["data"]["options"]["password"] = f"old-{MARK}"
    saved["samestep"]["changes"] = config["about"]["changes"] = changes
    shutil.rmtree(old / "checkpoints")
    (old / "checkpoints").mkdir()
    torch.save(saved, old / "checkpoints/last.ckpt")
    (old / "config.yaml").write_text(yaml.safe_dump(config))
    (old / "result.json").write_text(json.dumps(Run(0, "", old).result | {"changes": changes}))

    new = tmp_path / "new"
    tracker = MODULE[4]
    scored = forked("eval", f"ckpt_path={old}", tracker, path=new / "eval").ok()
    assert proof(f"old-{MARK}") in scored.output
    longer = ["logger=none", "trainer.max_epochs=3", f"ckpt_path={old}"]
    resumed = forked("train", *MODULE, *longer, path=new / "run").ok()
    assert "resumed at step 4" in resumed.output and proof(KEY) in resumed.output
    compared = forked("compare", old, new / "run", f"output={new / 'compare.html'}").ok()
    shutil.copy(forked("report", old).ok().last_line, new)
    assert not leaks(new, scored, resumed, compared)
