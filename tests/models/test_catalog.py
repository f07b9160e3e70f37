"""Retired and misspelled model names."""

import pytest

from outlast.core.errors import ModelError
from tests.models.server import build_error_response
from tests.support.processes import run_cli


@pytest.mark.parametrize(
    "response",
    [
        build_error_response(
            400, "Unable to access non-serverless model m.", code="model_not_available"
        ),
        build_error_response(400, "The model `m` has been decommissioned."),
        build_error_response(400, "Invalid model: m"),
        build_error_response(400, "Model Not Exist"),
        build_error_response(400, "m is not a valid model ID"),
        build_error_response(404, "model: m", type="not_found_error"),
        build_error_response(404, "This model models/m is no longer available."),
        build_error_response(410, "Gone"),
        build_error_response(503, "No channel.", code="model_not_found"),
    ],
)
async def test_a_retired_name_fails_immediately_and_explains_how_to_choose_another(
    server, response
):
    server.set_responses(response)
    with pytest.raises(ModelError, match=r"OUTLAST_MODEL.*together/zai-org/GLM-5\.3-Flash"):
        await server.create_model("together/m").ask("Hi")
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("provider", "listing"),
    [
        ("openai", {"data": [{"id": "new-2"}]}),
        ("together", [{"id": "new-2"}]),
        ("gemini", {"models": [{"name": "models/new-2"}]}),
        ("mistral", {"data": [{"id": "other", "aliases": ["new-2"]}]}),
    ],
)
async def test_check_looks_for_the_model_in_the_providers_list(server, provider, listing):
    server.routes["/v1/models"] = listing
    assert await server.create_model(f"{provider}/new-2").check() is None
    with pytest.raises(ModelError, match=r"does not list.*new-2.*OUTLAST_MODEL"):
        await server.create_model(f"{provider}/new-1").check()


@pytest.mark.parametrize(
    ("spec", "entry"),
    [
        ("anthropic/alias", {"id": "dated"}),
        ("openrouter/org/m:nitro", {"id": "org/m"}),
        ("azure/my-deployment", {"id": "other"}),
        ("openai-chat/m", {"id": "file.gguf", "owned_by": "llamacpp"}),
        ("openai-chat/org/m", {"id": "org/*"}),
    ],
)
async def test_check_accepts_valid_names_that_lists_omit(server, spec, entry):
    server.routes |= {"/v1/models": {"data": [entry]}, "/v1/models/alias": {"id": "dated"}}
    assert await server.create_model(spec).check() is None


@pytest.mark.parametrize("field", ["shutdown_date", "retires_at", "deprecation", "expiration_date"])
async def test_check_warns_of_an_announced_retirement(server, field):
    server.routes["/v1/models"] = {"data": [{"id": "m", field: "2999-01-02T00:00:00Z"}]}
    assert "deprecated, with the end date 2999-01-02." in await server.create_model().check()


@pytest.mark.parametrize("fields", [{"shutdown_date": "2020-01-02"}, {"lifecycle": "retired"}])
async def test_check_rejects_a_model_that_is_listed_as_retired(server, fields):
    server.routes["/v1/models"] = {"data": [{"id": "m", **fields}]}
    with pytest.raises(ModelError, match="as retired"):
        await server.create_model().check()


@pytest.mark.exhaustive
def test_doctor_fails_for_a_model_that_the_provider_does_not_list(fake_provider):
    output = run_cli("doctor", "--model", "openai-chat/retired", code=1).stdout
    assert "does not list this model. Its closest: scripted." in output
