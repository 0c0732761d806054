"""Make one report from the results of one or more runs, or from a killed run's journal."""

import argparse
from pathlib import Path


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths",
        nargs="+",
        type=Path,
        metavar="PATH",
        help="a results.json, a journal.jsonl, or a folder that holds one",
    )
    parser.add_argument(
        "-o",
        "--output",
        "--grad-report",
        type=Path,
        metavar="DIR",
        help="where the report goes (default: the folder of a single run, else reports)",
    )
    parser.add_argument(
        "--baseline",
        "--grad-baseline",
        type=Path,
        metavar="FILE",
        help="an earlier results.json to compare with",
    )


def main(args: argparse.Namespace) -> int:
    from gradharness.report.baseline import compare
    from gradharness.report.folder import JOURNAL, PAGE, RESULTS, ReportFolder
    from gradharness.report.merge import merge
    from gradharness.report.storage import latest_record, load_run, read_journal
    from gradharness.report.verdict import verdict_of
    from gradharness.report.writer import ReportWriter

    files = [latest_record(path) if path.is_dir() else path for path in args.paths]
    run = merge(
        [read_journal(file) if file.suffix == ".jsonl" else load_run(file) for file in files]
    )
    baseline = load_run(args.baseline) if args.baseline else None

    if args.output:
        directory = args.output
    elif len(files) == 1 and files[0].name in (JOURNAL, RESULTS):
        directory = files[0].parent
    else:
        directory = Path("reports")
        inputs = {file.resolve() for file in [*files, args.baseline] if file}
        if (directory / RESULTS).resolve() in inputs:
            directory /= "merged"

    changes = compare(run, baseline).lines() if baseline else []
    verdict = verdict_of(run)
    with ReportWriter(ReportFolder(directory)) as writer:
        writer.publish(run, baseline)
        page = [] if writer.errors else [f"report: {directory / PAGE}"]
        print(*changes, *page, verdict, sep="\n")
    return verdict.exit_code
