from concurrent.futures import ThreadPoolExecutor

from langcbm.review import queue
from tests.review.reviewed import append_correction
from tests.review.scored import write_scored_results
from tests.review.server import CERTAIN_ROW, FAILED_ROW, INCOMPLETE_ROW, OOD_ROW, UNCERTAIN_ROW


def query_rows(server, **query):
    return [
        server.session.get_row_index(item["id"]) for item in server.query_queue(**query)["items"]
    ]


def claim_next_row(server, who, **query):
    viewer = {"tab_id": who, "who": who}
    case_id = server.query_queue(**{"move": "next-open", "viewer": viewer} | query)["found"]
    return case_id and server.session.get_row_index(case_id)


def test_queue_orders_review_first_and_filters_by_corrections(server, results):
    assert query_rows(server) == [UNCERTAIN_ROW, OOD_ROW, INCOMPLETE_ROW, CERTAIN_ROW, FAILED_ROW]
    assert query_rows(server, label="sky") == [UNCERTAIN_ROW, CERTAIN_ROW]
    append_correction(results, "certain.png", {"bar": "yes"}, patient="Px7")
    append_correction(results, "ward/uncertain.png", diagnosis="leaf")
    assert query_rows(server, status="review", progress="open") == [OOD_ROW, INCOMPLETE_ROW]
    assert (
        query_rows(server, progress="finished")
        == query_rows(server, label="leaf")
        == [UNCERTAIN_ROW]
    )
    assert query_rows(server, label="barred") == query_rows(server, search="pX7") == [CERTAIN_ROW]
    assert query_rows(server, search="PNG b") == [OOD_ROW, INCOMPLETE_ROW]
    page = server.query_queue(search="nothing")
    assert (page["finished"], page["readable"], page["for_review_open"]) == (1, 4, 2)
    server.undo(UNCERTAIN_ROW)
    assert query_rows(server, label="sky", progress="open") == [UNCERTAIN_ROW]


def test_move_crosses_pages_and_skips_finished_cases(start_server, tmp_path, model, predictions):
    predictions_by_path = {f"{number}.png": predictions["certain.png"] for number in range(120)}
    server = start_server(
        write_scored_results(tmp_path / "results.csv", model, predictions_by_path)
    )

    def move(direction, row, **query):
        page = server.query_queue(move=direction, case_id=server.session.get_case_id(row), **query)
        return page["found"] and server.session.get_row_index(page["found"]), page["page"]

    assert query_rows(server, page=99) == list(range(100, 120))
    assert (move("next", 49), move("previous", 50), move("stay", 119)) == (
        (50, 1),
        (49, 0),
        (119, 2),
    )
    assert move("next", 119) == move("previous", 0) == (None, 0)
    for row in (0, 50):
        server.edit(row, {"diagnosis": "sky"})
    assert (move("next-open", 49), move("next-open", 119)) == ((51, 1), (1, 0))
    assert move("next", 50, progress="open") == (51, 0)


def test_filters_match_custom_diagnoses_and_unassessable_cases(server):
    server.edit(CERTAIN_ROW, {"diagnosis": "Storm cloud"})
    server.edit(INCOMPLETE_ROW, {"unassessable": True}, who="reader 2")
    assert server.query_queue()["custom_diagnoses"] == ["Storm cloud"]
    assert (
        query_rows(server, label="Storm cloud")
        == query_rows(server, search="storm")
        == [CERTAIN_ROW]
    )
    assert query_rows(server, progress="unassessable") == [INCOMPLETE_ROW]
    assert query_rows(server, progress="finished") == [INCOMPLETE_ROW, CERTAIN_ROW]
    assert query_rows(server, progress="mine", viewer={"tab_id": "1", "who": "reader 1"}) == [
        CERTAIN_ROW
    ]
    server.undo(CERTAIN_ROW)
    assert server.query_queue()["custom_diagnoses"] == []


def test_concurrent_moves_on_two_servers_lease_different_cases(start_server, results):
    servers = start_server(results), start_server(results)
    with ThreadPoolExecutor(4) as pool:
        claimed_rows = list(pool.map(claim_next_row, servers * 2, "abcd"))
    assert sorted(claimed_rows) == [CERTAIN_ROW, UNCERTAIN_ROW, OOD_ROW, INCOMPLETE_ROW]
    page = servers[0].query_queue(move="next-open", viewer={"tab_id": "e", "who": "e"})
    assert (page["found"], page["leased_count"]) == (None, 4)


def test_lease_ends_on_release_expiry_or_corrupt_file(server, monkeypatch):
    assert (claim_next_row(server, "a"), claim_next_row(server, "a")) == (
        UNCERTAIN_ROW,
        UNCERTAIN_ROW,
    )
    assert claim_next_row(server, "b", move="next") == OOD_ROW
    assert server.query_queue(case_id=server.session.get_case_id(UNCERTAIN_ROW))["viewers"] == ["a"]
    server.query_queue(viewer={"tab_id": "a", "who": "a"})
    with monkeypatch.context() as patch:
        patch.setattr(queue, "LEASE_SECONDS", -1)
        assert claim_next_row(server, "c") == UNCERTAIN_ROW
    assert claim_next_row(server, "d") == UNCERTAIN_ROW
    (lease_file,) = server.session.table.path.parent.glob(".*.leases")
    lease_file.write_text('{"d": ')
    assert claim_next_row(server, "e") == UNCERTAIN_ROW
