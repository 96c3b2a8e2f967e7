"""No command replaces an input, a foreign file, or the result of other inputs."""

import shutil
from pathlib import Path

import pandas as pd
import pytest

import redomain
from helpers import TINY_SETTINGS, create_clone, make_images, read_table
from redomain import RedomainError
from redomain.artifacts import parquet
from redomain.cli import app
from redomain.config.settings import resolve_settings
from redomain.engine.trainer import Trainer
from redomain.planning import history
from redomain.planning.plan import Plan
from redomain.utils.filesystem import write_text


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def inputs(images, tmp_path_factory):
    """Two datasets, each with its split, labels and model."""
    directory, results = tmp_path_factory.mktemp("inputs"), []
    for index, data in enumerate([images, make_images(directory / "other", seed=1)]):
        split = redomain.split(data, directory / f"split{index}", "red")
        labels = redomain.labels(data, directory / f"labels{index}", "random", split=split)
        model = redomain.train(data, directory / f"model{index}", split, settings=TINY_SETTINGS)
        results.append({"data": data, "split": split, "labels": labels, "model": model})
    return results


COMMANDS = {
    "prepare": lambda x, **o: redomain.prepare(x["data"], "out", TINY_SETTINGS, **o),
    "split": lambda x, **o: redomain.split(x["data"], "out", "red", **o),
    "labels": lambda x, **o: redomain.labels(x["data"], "out", "random", **o),
    "labels as CSV": lambda x, **o: redomain.labels(x["data"], "out.csv", "random", **o),
    "train": lambda x, **o: redomain.train(
        x["data"], "out", x["split"], settings=TINY_SETTINGS, **o
    ),
    "fit": lambda x, **o: redomain.fit(x["data"], "out", "erm", settings=TINY_SETTINGS, **o),
    "evaluate": lambda x, **o: redomain.evaluate(x["model"], x["data"], "out", **o),
    "predict": lambda x, **o: redomain.predict(x["model"], x["data"], "out", **o),
    "inspect": lambda x, **o: redomain.inspect(x["labels"], None, "out", TINY_SETTINGS, **o),
    "export": lambda x, **o: redomain.export(x["model"], "out", **o),
}
FILES = {"prepare": "out/samples.parquet", "labels as CSV": "out.csv", "export": "out/model.onnx"}


@pytest.mark.parametrize("name", COMMANDS)
def test_output_is_replaced_without_overwrite_only_for_same_inputs(inputs, monkeypatch, name):
    command, file = COMMANDS[name], Path(FILES.get(name, "out"))

    def assert_refused(arguments, message):
        content = file.read_bytes()
        with monkeypatch.context() as patch, pytest.raises(RedomainError, match=message):
            patch.delattr(Trainer, "take_step")  # the check comes before the work
            command(arguments)
        assert file.read_bytes() == content

    file.parent.mkdir(exist_ok=True)
    file.write_text("notes")
    assert_refused(inputs[0], "did not write.*--overwrite")
    command(inputs[0], overwrite=True)
    command(inputs[0])
    assert_refused(inputs[1], "other inputs.*--overwrite")


def test_changed_settings_require_overwrite(inputs):
    data, split, model = (inputs[0][key] for key in ("data", "split", "model"))
    with pytest.raises(RedomainError, match="differ in method"):
        redomain.train(data, model, split, method="coral", settings=TINY_SETTINGS)
    with pytest.raises(RedomainError, match="differ in seed"):
        redomain.split(data, split, "red", seed=1)


@pytest.mark.parametrize(
    "command",
    [
        "prepare samples.parquet --out .",
        "inspect labels.parquet --data samples.parquet --out samples.parquet",
        "split data --target fold_0 --folds labels.parquet --out labels.parquet",
        "split data --target red --out link",
        "labels data --config config.yaml --out config.yaml",
        "labels data --out data/red/bar/0.png",
        "fit data --set train.weights=model --out model",
        "fit data --method coral+labels.parquet --out labels.parquet",
        "predict model data --out data/red/bar/0.png",
        "evaluate model data --out model",
    ],
)
def test_an_input_is_not_replaced_even_with_overwrite(inputs, command):
    shutil.copytree(inputs[0]["data"], "data")
    shutil.copy(inputs[0]["model"], "model")
    shutil.copy(inputs[0]["labels"], "labels.parquet")
    rows = pd.read_parquet(inputs[0]["split"])
    rows.assign(path="data/" + rows["path"]).to_parquet("samples.parquet")
    Path("config.yaml").write_text("preset: demo")
    Path("link").symlink_to("data/red/bar/0.png")
    with pytest.raises(RedomainError, match="is also an input"):
        app([*command.split(), "--overwrite"], standalone_mode=False)


@pytest.mark.parametrize("name", ["pixels.npy", "findings.csv"])
def test_prepare_keeps_user_files_with_its_output_names(images, name):
    Path(name).write_text("notes")
    with pytest.raises(RedomainError, match=name):
        redomain.prepare(images, ".", TINY_SETTINGS)


def test_output_suffix_selects_or_must_match_format(images):
    data = shutil.copytree(images, Path("data"))
    (data / "blue").rename(data / "=blue")
    file = redomain.labels(data, "labels.csv", "random", exclude="red")
    assert pd.read_csv(file)["path"][0] == "'=blue/bar/0.png"
    assert sum(map(len, redomain.domain_datasets(file, data, target="red"))) == 60
    with pytest.raises(RedomainError, match=r"cannot write \.csv.*End the name in \.parquet"):
        redomain.split(data, "split.csv", "red")


@pytest.mark.parametrize(
    "name", ["metrics.json", "runs.csv", "report.html", "table1.csv", "table1.md", "table1.tex"]
)
def test_the_workflow_keeps_a_users_file_in_results(images, name):
    file = Path("results", name)
    file.parent.mkdir()
    file.write_text('{"test": {"accuracy": 0.9}}')
    with pytest.raises(RedomainError, match=f"results/{name}.*--overwrite"):
        redomain.run(images, settings=TINY_SETTINGS)
    assert file.read_text() == '{"test": {"accuracy": 0.9}}'

    settings = TINY_SETTINGS | {"data": images}
    for overwrite in (True, False):
        redomain.table(settings=settings, overwrite=overwrite)
        redomain.write_report(settings=settings, overwrite=overwrite)
    assert "0.9}" not in file.read_text()


@pytest.mark.slow
def test_snakemake_keeps_user_files_and_settings_yaml(tmp_path):
    clone = create_clone(tmp_path / "clone", methods=["erm"])
    (clone.directory / "results").mkdir()
    for name in ("settings.yaml", "metrics.json"):
        (clone.directory / "results" / name).write_text("mine")
    output = clone.run("snakemake", "--cores=2", "results/table1.csv", succeeds=False)
    assert "would replace results/metrics.json" in output
    assert not clone.get_result_mtimes("models")
    assert "Settings come from params.yaml" in clone.run("redomain", "run", "--overwrite")
    assert read_table(clone)["dataset"].tolist() == ["shapes"]
    assert (clone.directory / "results/settings.yaml").read_text() == "mine"


def test_an_edited_table_is_never_lost(images):
    settings = TINY_SETTINGS | {"data": images}
    redomain.table(settings=settings)
    Path("results/table1.md").unlink()
    file = Path("results/table1.tex")
    file.write_text(edited := file.read_text() + "% my caption")
    redomain.write_report(settings=settings)
    assert file.read_text() == edited
    redomain.table(settings=settings)
    assert [path.read_text() for path in Path("results/outdated").iterdir()] == [edited]


@pytest.mark.parametrize("change", [{"split.val_share": 0.3}, {"domains": 2}, {}])
def test_fit_requires_overwrite_for_other_split_or_labels(images, change):
    rows = pd.read_parquet(redomain.labels(images, "labels.parquet", "random"))[["path", "domain"]]
    rows.to_csv("mine.csv", index=False)
    redomain.fit(images, "model", "coral+mine.csv", settings=TINY_SETTINGS)
    if not change:
        rows.assign(domain=rows["domain"] % 2).to_csv("mine.csv", index=False)
    with pytest.raises(RedomainError, match="other inputs"):
        redomain.fit(images, "model", "coral+mine.csv", settings=TINY_SETTINGS | change)


def test_clean_keeps_an_outdated_labels_file_that_another_row_reads(images):
    data = shutil.copytree(images, Path("data"))
    settings = TINY_SETTINGS | {"data": str(data), "targets": "red", "seeds": 0}

    def record_run(method, **changes):
        plan = Plan(resolve_settings(settings | {"methods": method} | changes), fetch=False)
        (run,) = plan.list_runs("table1")
        history.record_plan(plan)
        for job in (run.labels_job, run.train_job):
            write_text(Path(job.output), "")
        return Path(run.labels_job.output), Path(run.train_job.output)

    write_text(Path("custom/mine.py"), "def divide(sources): return 1")
    labels, model = record_run("coral+mine")
    write_text(Path("custom/mine.py"), "def divide(sources): return 22")
    record_run(f"coral+{labels}")
    assert list(redomain.clean(settings=settings | {"methods": "erm"})) == [model]


def test_changed_decoder_outdates_labels_and_model(prepared, split, capsys):
    data = shutil.copytree(prepared, Path("prepared"))

    def count_up_to_date_outputs():
        redomain.labels(data, "labels.parquet", "random", split=split)
        redomain.train(data, "model", split, settings=TINY_SETTINGS | {"train.steps": 1})
        return capsys.readouterr().err.count("is up to date")

    assert [count_up_to_date_outputs(), count_up_to_date_outputs()] == [0, 2]
    rows, header = parquet.read_table(data / "samples.parquet", "samples")
    parquet.write_table(data / "samples.parquet", "samples", rows, header | {"source": "other"})
    assert count_up_to_date_outputs() == 0
