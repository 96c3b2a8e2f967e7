"""Builds the jobs from `prepare` to `evaluate`, for one target and seed."""

from dataclasses import dataclass, replace
from pathlib import Path

from redomain.artifacts import job_keys
from redomain.artifacts.hashing import compute_digest
from redomain.artifacts.source_tracing import compute_source_digest
from redomain.artifacts.trial_files import TrialFiles
from redomain.config.search_space import build_search_space, list_trials
from redomain.config.settings import SEARCH_SPACE_PREFIX, Settings
from redomain.errors import RedomainError
from redomain.planning.folds import Folds
from redomain.planning.jobs import OUTPUT_PATTERNS, SCRATCH_DIRECTORY, Job, build_file_name


@dataclass(frozen=True)
class RunJobs:
    """The five jobs of one run: one method and labeller, on one target and seed.

    In a search, `train_job` depends on the trials' jobs, and selects one.
    """

    method: str
    labeller: str
    target: str
    seed: int
    prepare_job: Job
    split_job: Job
    labels_job: Job
    train_job: Job
    evaluate_job: Job


class JobBuilder:
    """Builds the jobs of one `target` and `seed`, and registers them in `jobs` by output path.

    Jobs with the same output path are deduplicated, so runs share their common dependencies.
    """

    def __init__(
        self, data: Folds, settings: Settings, target: str, seed: int, jobs: dict[str, Job]
    ) -> None:
        self.data, self.settings, self.jobs = data, settings, jobs
        self.target, self.seed = target, seed
        if settings.split.rule == "official":
            data.fetch_official_lists()
        prepare_job = data.build_prepare_job(settings)
        self._prepare_job = jobs.setdefault(prepare_job.output, prepare_job)

        code_digest = compute_source_digest(*job_keys.list_entry_modules("split"))
        self._sources_key = compute_digest(
            data.get_source_fingerprint(target, settings.split.near_duplicates),
            target,
            seed,
            settings.split,
            code_digest,
        )
        self._split_key = compute_digest(self._sources_key, data.fingerprint)  # with target images

        prepared_directory = str(Path(prepare_job.output).parent)
        arguments = [prepared_directory, f"--target={target}", f"--seed={seed}"]
        if data.labels_file:
            arguments.append(f"--folds={data.labels_file}")
        split_job = self._add_job("split", (self._split_key,), (self._prepare_job,), *arguments)

        # Every later step starts from the prepared images and the split.
        self._common_dependencies = (self._prepare_job, split_job)
        self._common_arguments = (
            prepared_directory,
            f"--split={split_job.output}",
            f"--scratch={SCRATCH_DIRECTORY}",
        )

    def build_labels_job(self, labeller: str) -> tuple[Job, str]:
        """Return the stage-1 job for `labeller`, and its job key."""
        labeller = substitute_target(labeller, self.target)
        data = self.data
        source_count = data.get_source_count(self.target)
        key = job_keys.compute_labels_key(
            self._sources_key,
            source_count,
            labeller,
            self.seed,
            self.settings,
            data.fetch,
            data.metadata_fingerprint,
        )
        initial_labeller = job_keys.get_initial_labeller(labeller, source_count, self.settings)
        features_jobs = self._add_features_jobs("labels", labeller, initial_labeller)
        job = self._add_job(
            "labels",
            (Path(labeller).stem, key),
            (*self._common_dependencies, *features_jobs),
            *self._common_arguments,
            f"--labeller={labeller}",
            labeller=labeller,
        )
        return job, key

    def build_run_jobs(self, method: str, labeller: str) -> RunJobs:
        """Return the jobs that train `method` on the domains of `labeller`, and evaluate it."""
        labels_job, labels_key = self.build_labels_job(labeller)
        name_parts = (method, Path(substitute_target(labeller, self.target)).stem)

        model_key = job_keys.compute_model_key(
            labels_key, method, self.seed, self.settings, self.data.fetch
        )
        features_jobs = self._add_features_jobs("train", method)
        arguments = (*self._common_arguments, f"--labels={labels_job.output}", f"--method={method}")
        train_job = self._build_job(
            "train",
            (*name_parts, model_key),
            (*self._common_dependencies, *features_jobs, labels_job),
            *arguments,
            method=method,
        )
        if self.settings.search.trial_count > 1:
            train_job, model_key = self._build_search(
                train_job, arguments, method, name_parts, model_key
            )
        train_job = self.jobs.setdefault(train_job.output, train_job)

        code_digest = compute_source_digest(*job_keys.list_entry_modules("evaluate"))
        scores_key = compute_digest(
            model_key, self._split_key, self.data.metadata_fingerprint, code_digest
        )
        evaluate_job = self._add_job(
            "evaluate",
            (*name_parts, scores_key),
            (*self._common_dependencies, *features_jobs, train_job),
            train_job.output,
            *self._common_arguments,
        )
        jobs = (*self._common_dependencies, labels_job, train_job, evaluate_job)
        return RunJobs(method, labeller, self.target, self.seed, *jobs)

    def _build_search(
        self,
        default_job: Job,
        train_arguments: tuple[str, ...],
        method: str,
        name_parts: tuple[str, ...],
        model_key: str,
    ) -> tuple[Job, str]:
        """Add a job per trial. Return the job that selects one, and its key.

        `default_job` is the run's training without a search. `train_arguments` are its arguments
        except --out, and `model_key` is its key.
        """
        search, space = self.settings.search, build_search_space(self.settings, method)
        source_count = self.data.get_source_count(self.target)
        if search.selection == "leave_one_domain_out" and source_count < 2:
            raise RedomainError(
                f"search.selection=leave_one_domain_out needs 2 or more given source domains, but "
                f"the target {self.target} leaves {source_count}. Use source_validation."
            )
        trials_key = compute_digest(
            model_key,
            search.selection,
            self._split_key if search.selection == "oracle" else None,
            compute_source_digest(*job_keys.list_entry_modules("trial")),
        )
        files = TrialFiles(self._build_stem(*name_parts, trials_key), Path(default_job.output))
        # A job receives every value as if the user had set it, so its space must be explicit.
        values = {
            key: value
            for key, value in self.settings.values.items()
            if not key.startswith(SEARCH_SPACE_PREFIX)
        } | {SEARCH_SPACE_PREFIX + key: repr(distribution) for key, distribution in space.items()}
        template = replace(
            default_job,
            modules=job_keys.list_entry_modules("select_trial", method),
            settings=replace(self.settings, values=values),
        )
        arguments = (
            *train_arguments,
            f"--prefix={files.prefix}",
            f"--default-model={files.default_model}",
        )
        trials, trial_jobs = list_trials(self.settings, space, self.seed), []
        for trial in trials:
            output = str(files.get_record_file(replace(trial, is_screening=search.drop_early)))
            trial_arguments = (*arguments, f"--index={trial.index}", f"--out={output}")
            job = replace(template, step="trial", output=output, arguments=trial_arguments)
            trial_jobs.append(self.jobs.setdefault(output, job))

        code_digest = compute_source_digest(*job_keys.list_entry_modules("select_trial"))
        key = compute_digest([job.output for job in trial_jobs], code_digest)
        output = OUTPUT_PATTERNS["train"].format(name=self._build_stem(*name_parts, "search", key))
        selection_job = replace(
            template,
            output=output,
            dependencies=(*default_job.dependencies, *trial_jobs),
            arguments=(*arguments, f"--out={output}"),
            selects_trial=True,
            optional_outputs=tuple(
                str(file)
                for trial in trials
                for file in (files.get_record_file(trial), files.get_model_file(trial))
            ),
        )
        return selection_job, key

    def _add_features_jobs(self, step: str, *plugins: str | None) -> list[Job]:
        """Return the jobs that cache the features which `plugins` read, for every image."""
        sources = (
            source
            for plugin in filter(None, plugins)
            for source in job_keys.list_feature_sources(step, plugin, self.settings)
        )
        return list(map(self._add_features_job, dict.fromkeys(sources)))

    def _add_features_job(self, source: job_keys.FeatureSource) -> Job:
        cache_key = job_keys.compute_features_key(source, self.settings, self.data.fetch)
        key = compute_digest(cache_key, self._prepare_job.output)
        stem = build_file_name(self.data.name, source.backbone, f"{source.image_size}px", key)
        output = OUTPUT_PATTERNS["features"].format(name=stem)
        arguments = (
            str(Path(self._prepare_job.output).parent),
            f"--backbone={source.backbone}",
            f"--weights={source.weights}",
            f"--image-size={source.image_size}",
            f"--out={output}",
        )
        modules = job_keys.list_entry_modules("features")
        job = Job("features", output, (self._prepare_job,), arguments, modules, self.settings)
        return self.jobs.setdefault(output, job)

    def _build_stem(self, *name_parts: str) -> str:
        return build_file_name(self.data.name, self.target, f"s{self.seed}", *name_parts)

    def _add_job(
        self,
        step: str,
        name_parts: tuple[str, ...],
        dependencies: tuple[Job, ...],
        *arguments: str,
        labeller: str | None = None,
    ) -> Job:
        job = self._build_job(step, name_parts, dependencies, *arguments, labeller=labeller)
        return self.jobs.setdefault(job.output, job)

    def _build_job(
        self,
        step: str,
        name_parts: tuple[str, ...],
        dependencies: tuple[Job, ...],
        *arguments: str,
        labeller: str | None = None,
        method: str | None = None,
    ) -> Job:
        output = OUTPUT_PATTERNS[step].format(name=self._build_stem(*name_parts))
        modules = job_keys.list_entry_modules(step, labeller or method)
        arguments = (*arguments, f"--out={output}")
        return Job(step, output, dependencies, arguments, modules, self.settings, labeller)


def substitute_target(labeller: str, target: str) -> str:
    """Replace `{target}` in a labels file's path: labels fitted on a target are invalid for it."""
    return labeller.replace("{target}", target)
