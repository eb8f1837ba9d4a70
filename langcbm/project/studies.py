"""The stages of pipelines/studies/dvc.yaml.

As in `langcbm.pipeline.stages`, each function has its imports, which its fingerprint follows.
"""

from langcbm.pipeline import paths


def run_table1() -> None:
    from langcbm.research.studies.comparisons import compare_models
    from langcbm.research.studies.stage import run_study

    run_study("table1", compare_models)


def run_table2() -> None:
    from langcbm.research.studies.comparisons import compare_variants
    from langcbm.research.studies.stage import run_study

    run_study("table2", compare_variants)


def run_prompts() -> None:
    from langcbm.research.studies.comparisons import choose_prompt
    from langcbm.research.studies.stage import run_study

    run_study("prompts", choose_prompt)


def run_figure2() -> None:
    from langcbm.research.studies.interventions import compute_curves_by_model
    from langcbm.research.studies.stage import run_study

    run_study("figure2", compute_curves_by_model)


def run_figure3() -> None:
    from langcbm.research.studies.stage import run_study
    from langcbm.research.studies.weight_change import measure_weight_change

    run_study("figure3", measure_weight_change)


def run_figure4() -> None:
    from langcbm.research.studies.interventions import compute_curves_by_mode
    from langcbm.research.studies.stage import run_study

    run_study("figure4", compute_curves_by_mode)


def run_figure5() -> None:
    from langcbm.research.studies.comparisons import run_corruption_study
    from langcbm.research.studies.stage import run_study

    run_study("figure5", run_corruption_study)


def run_policies() -> None:
    from langcbm.research.studies.interventions import compute_curves_by_policy
    from langcbm.research.studies.stage import run_study

    run_study("policies", compute_curves_by_policy)


def run_rereading() -> None:
    from langcbm.research.studies.rereading import reread_after_corrections
    from langcbm.research.studies.stage import run_study

    run_study("rereading", reread_after_corrections)


def run_leakage() -> None:
    from langcbm.research.studies.interventions import score_leakage
    from langcbm.research.studies.stage import run_study

    run_study("leakage", score_leakage)


def write_report() -> None:
    from langcbm.pipeline.tracking.runs import open_run, read_model_name
    from langcbm.research.studies.report import write_study_report
    from langcbm.research.studies.results import StudyResultSet
    from langcbm.scoring.registry.store import open_store

    write_study_report(StudyResultSet.from_directory(paths.STUDIES), paths.STUDY_REPORT)
    with open_store(create=True) as store, open_run(store, read_model_name(), "studies", {}) as run:
        store.client.log_artifact(run.id, str(paths.STUDY_REPORT))
    print(f"Wrote {paths.STUDY_REPORT}.")
