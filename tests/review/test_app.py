import io
import os
import shutil
import signal
import stat
import subprocess
import sys

import pytest
from PIL import Image

import langcbm
from langcbm.cli.scoring import export, review
from langcbm.deploy.batch.job import Job
from langcbm.deploy.batch.run import run_job
from langcbm.errors import LangCBMError
from langcbm.images.decode import decode_image
from langcbm.images.memory import FILE_BYTE_BUDGET, PIXEL_BUDGET
from langcbm.runtime import apply_data_umask
from tests.deploy.server.running import connect
from tests.dicom_files import make_dicom
from tests.review.scored import write_scored_results
from tests.review.server import CERTAIN_ROW, FAILED_ROW, build_case_request

BASE_INSTALL_SCRIPT = """
import sys
sys.modules.update(dict.fromkeys(["torch", "transformers", "pandas", "pyarrow", "mlflow", "scipy"]))
from langcbm.cli import main
main()
"""


def test_image_endpoint_serves_decoded_pixels_only_while_file_is_unchanged(
    start_server, tmp_path, model, predictions
):
    (images := tmp_path / "images").mkdir()
    (images / "\udce9.dcm").write_bytes(content := make_dicom(PatientName="Planted"))
    certain = predictions["certain.png"]
    server = start_server(
        write_scored_results(tmp_path / "r.csv", model, predictions | {"\udce9.dcm": certain})
    )
    png = server.request_image(5).content
    assert Image.open(io.BytesIO(png)).tobytes() == decode_image(content).tobytes()
    assert b"Planted" not in png
    assert server.request_image(FAILED_ROW).status_code == 404
    shutil.copy(images / "ood.png", images / "certain.png")
    assert server.request_image(CERTAIN_ROW).status_code == 409
    (images / "certain.png").unlink()
    assert server.request_image(CERTAIN_ROW).status_code == 404


def test_image_endpoint_encodes_while_byte_and_pixel_budgets_are_reserved(server, monkeypatch):
    is_reserved, save = [], Image.Image.save

    def record_and_save(*arguments, **options):
        is_reserved.extend(b._available < b.capacity for b in (FILE_BYTE_BUDGET, PIXEL_BUDGET))
        save(*arguments, **options)

    monkeypatch.setattr(Image.Image, "save", record_and_save)
    assert (server.request_image(CERTAIN_ROW).status_code, is_reserved) == (200, [True, True])


@pytest.mark.parametrize(("umask", "expected_mode"), [("", 0o600), ("007", 0o660)])
def test_written_files_take_mode_from_umask(
    start_server, results, monkeypatch, umask, expected_mode
):
    monkeypatch.setenv("LANGCBM_UMASK", umask)
    existing_files = set(results.parent.iterdir())
    with apply_data_umask():
        server = start_server(results)
        server.edit(CERTAIN_ROW, {"patient": "P1"})
        server.query_queue(move="next", viewer={"tab_id": "1", "who": "reader 1"})
        export(results, results.with_name("corrected.csv"))
    written_files = set(results.parent.iterdir()) - existing_files
    assert {file.suffix for file in written_files} == {".jsonl", ".lock", ".leases", ".csv"}
    assert {stat.S_IMODE(file.stat().st_mode) for file in written_files} == {expected_mode}


def test_server_rejects_other_hosts_origins_and_files(server):
    get = server.client.get
    assert "default-src 'self'" in get("/").headers["content-security-policy"]
    assert get("/api/setup", headers={"host": "example.test"}).status_code == 403
    assert get("/api/export", headers={"origin": "http://example.test"}).status_code == 403
    for path in ("/static/..%2Fapp.py", "/static/app.py"):
        assert get(path).status_code == 404
    assert get("/api/cases/0").status_code == 410
    assert server.client.post("/api/cases/0/say", content="{}").status_code == 415


def test_review_finds_moved_model_and_images_through_options(
    start_server, results, model, predictions, tmp_path
):
    directory = shutil.copytree(model.bundle.directory, tmp_path / "model")
    write_scored_results(results, langcbm.load(directory), predictions)
    images = (tmp_path / "images").rename(tmp_path / "archive")
    with pytest.raises(LangCBMError, match="--images"):
        review(results, port=0)
    shutil.rmtree(directory)
    with pytest.raises(LangCBMError, match="--model"):
        review(results, port=0)
    server = start_server(results, model=str(model.bundle.directory), images=images)
    assert server.request_image(CERTAIN_ROW).status_code == 200


def test_review_command_requires_token_runs_on_base_install_and_keeps_edit_after_kill(
    server, results
):
    command = [sys.executable, "-c", BASE_INSTALL_SCRIPT, "review", results, "--port", "0"]
    environment = os.environ | {"LANGCBM_TOKEN": ""}
    process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment)
    case = server.case(CERTAIN_ROW)
    try:
        line = next(line for line in process.stdout if line.startswith("Review at"))
        url, token = line.split()[-1].split("/#token=")
        with connect(url) as client:
            body = build_case_request(case) | {"text": "It has a bar."}
            for path in ("setup", "export", f"cases/{case['id']}/picture"):
                assert client.get(f"/api/{path}").status_code == 401
            assert client.post(f"/api/cases/{case['id']}/sentence", json=body).status_code == 401
            client.headers["authorization"] = f"Bearer {token}"
            assert not client.get("/api/setup").json()["can_reread"]
            reply = client.post(f"/api/cases/{case['id']}/sentence", json=body)
            assert reply.json()["case"]["label"] == "barred"
            assert client.get("/api/export").status_code == 200
    finally:
        process.send_signal(signal.SIGKILL)
        process.communicate()
    assert url.startswith("http://127.0.0.1:")
    assert server.case(CERTAIN_ROW)["label"] == "barred"


def test_reread_of_real_job_returns_changed_concepts_and_writes_nothing(
    start_server, tiny_bundle, tiny_images, tmp_path
):
    results = run_job(Job(tiny_images, str(tiny_bundle), tmp_path / "results.csv")).record.results
    server, model = start_server(results), langcbm.load(tiny_bundle)
    assert server.post(0, "reread").status_code == 422
    case = server.edit(0, {"concept.bar": "yes"})
    reread_concepts = model.reread(tiny_images / case["path"], {"bar": "yes"}).concepts
    proposed = server.post(case, "reread").json()["concepts"]
    current = server.session.get_case(0).revised.concepts
    assert {
        **current,
        **{group: model.schema.parse_value(group, value) for group, value in proposed.items()},
    } == reread_concepts
    assert len(server.read_log()) == 1
