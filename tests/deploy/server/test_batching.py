import io
import logging

from PIL import Image

from langcbm.deploy.server import batching
from langcbm.images import decode
from langcbm.vlm.outputs import VlmOutput
from tests.deploy.server.running import assert_matches_prediction, wait_until
from tests.images.samples import encode_line


def occupy_vlm(server, clients, blocking_vlm, file):
    first = clients.submit(server.predict, file)
    wait_until(lambda: blocking_vlm.batches)
    return first


def record_decoding(monkeypatch):
    decoded, preprocess_source = [], batching.preprocess_source

    def preprocess_and_record(file, settings):
        decoded.append(image := preprocess_source(file, settings))
        return image

    monkeypatch.setattr(batching, "preprocess_source", preprocess_and_record)
    return decoded


def test_requests_are_decoded_while_vlm_is_busy_and_batched_together(
    server, clients, blocking_vlm, model, files, monkeypatch
):
    first, decoded = (
        occupy_vlm(server, clients, blocking_vlm, files[0]),
        record_decoding(monkeypatch),
    )
    others = [clients.submit(server.predict, file) for file in files[1:19]]
    wait_until(lambda: len(decoded) == 18)
    blocking_vlm.release()

    for response, prediction in zip([first, *others], model.predict(files[:19]), strict=True):
        assert_matches_prediction(response.result().json()["predictions"][0], prediction)
    assert blocking_vlm.batches == [1, 16, 2]


def test_large_image_is_queued_at_model_input_size(server, model, monkeypatch):
    decoded, size = record_decoding(monkeypatch), model.bundle.manifest.image.size
    Image.new("RGB", (2000, 1500)).save(large := io.BytesIO(), "JPEG")

    assert server.predict(large.getvalue()).status_code == 200
    assert [image.pixels.shape for image in decoded] == [(size, size, 3)]


def test_text_routes_and_probes_do_not_wait_for_vlm(server, clients, blocking_vlm, files):
    first = occupy_vlm(server, clients, blocking_vlm, files[0])

    text = server.client.post("/v1/classify", json={"descriptions": ["a"]})
    body = {"prediction": text.json()["predictions"][0], "corrections": {"bar": "no"}}
    responses = [
        text,
        server.client.post("/v1/intervene", json=body),
        server.client.get("/ready"),
        server.predict(b"no image"),
    ]

    assert [response.status_code for response in responses] == [200] * 4
    assert not first.done()


def test_full_queue_rejects_whole_request_with_429_and_recovers(
    server, clients, blocking_vlm, files
):
    waiting = clients.submit(server.predict_form, files[:19])
    wait_until(lambda: server.metric("langcbm_queued_images") == 19)

    rejected = server.predict_form(files[:2])
    blocking_vlm.release()

    assert (rejected.status_code, rejected.headers["retry-after"]) == (429, "1")
    assert waiting.result().status_code == server.predict_form(files[:2]).status_code == 200
    assert sum(blocking_vlm.batches) == 21


def test_request_over_queue_capacity_gets_413(server, files):
    response = server.predict_form(files[:21])

    assert (response.status_code, response.json()["detail"]) == (
        413,
        "A request may hold 20 images.",
    )


def test_image_of_disconnected_client_never_reaches_vlm(server, clients, blocking_vlm, files):
    first = occupy_vlm(server, clients, blocking_vlm, files[0])
    with server.open_connection() as connection:
        request_head = (
            f"POST /v1/predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(files[1])}"
        )
        connection.sendall(request_head.encode() + b"\r\n\r\n" + files[1])
        wait_until(lambda: server.metric("langcbm_queued_images") == 2)
    wait_until(lambda: server.metric("langcbm_queued_images") == 1)
    blocking_vlm.release()

    assert first.result().status_code == server.predict(files[2]).status_code == 200
    assert blocking_vlm.batches == [1, 1]
    assert server.metric("langcbm_requests_total", code="499") == 1


def test_image_that_raises_in_vlm_fails_alone_and_is_not_logged(
    server, clients, blocking_vlm, files, monkeypatch, caplog
):
    caplog.set_level(logging.INFO, "langcbm")
    secret = "Planted Name"

    def raise_on_black_image(pixels):
        outputs = blocking_vlm.describe_images(pixels)
        if not pixels.any(axis=(1, 2, 3)).all():
            raise RuntimeError(secret)
        return outputs

    monkeypatch.setattr(server.live.model.readout, "describe_images", raise_on_black_image)
    Image.new("RGB", (32, 32)).save(black := io.BytesIO(), "PNG")
    occupy_vlm(server, clients, blocking_vlm, files[0])
    decoded = record_decoding(monkeypatch)
    responses = [clients.submit(server.predict, f) for f in (files[1], black.getvalue(), files[2])]
    wait_until(lambda: len(decoded) == 3)
    blocking_vlm.release()

    predictions = [
        response.result().raise_for_status().json()["predictions"][0] for response in responses
    ]
    assert [prediction["status"] == "failed" for prediction in predictions] == [False, True, False]
    assert predictions[1]["reason_code"] == "vlm_rejected"
    together = server.predict_form([files[1], black.getvalue()]).json()["predictions"]
    assert [prediction["status"] == "failed" for prediction in together] == [False, True]
    assert blocking_vlm.batches[1] == 3
    assert "RuntimeError, raised at" in caplog.text
    assert secret not in caplog.text + responses[1].result().text


def test_vlm_that_raises_on_every_image_gives_500(server, files, monkeypatch):
    monkeypatch.setattr(server.live.model.readout, "describe_images", lambda _: 1 / 0)

    assert server.predict(files[0]).status_code == 500


def test_each_bad_image_of_request_gets_its_reason_code(server, files, monkeypatch):
    preprocess, describe_images = (
        decode.preprocess_with_geometry,
        server.live.model.readout.describe_images,
    )

    def preprocess_unless_small(image, settings):
        if image.size == (7, 7):
            raise MemoryError
        return preprocess(image, settings)

    def reject_black(pixels):
        pairs = zip(pixels, describe_images(pixels), strict=True)
        return [r if image.any() else VlmOutput("", rejection="refused") for image, r in pairs]

    monkeypatch.setattr(decode, "preprocess_with_geometry", preprocess_unless_small)
    monkeypatch.setattr(server.live.model.readout, "describe_images", reject_black)
    bad_files = [encode_line(9_000_000, 1), encode_line(7, 7), encode_line(8, 8)]

    good, *bad = server.predict_form([files[0], *bad_files]).json()["predictions"]

    assert good["status"] != "failed"
    assert [(prediction["status"], prediction["reason_code"]) for prediction in bad] == [
        ("failed", "unreadable"),
        ("failed", "out_of_memory"),
        ("failed", "vlm_rejected"),
    ]
    assert server.client.get("/ready").status_code == 200
