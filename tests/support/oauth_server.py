"""An OAuth 2.1 authorization server and its protected MCP server, as pages of a `FakeWebsite`."""

import asyncio
import secrets
from base64 import urlsafe_b64encode
from hashlib import sha256

from aiohttp import web
from yarl import URL


class OAuthServer:
    """It requires PKCE and the `resource` parameter, and accepts each refresh token once."""

    def __init__(self):
        self.origin = ""
        self.client_secrets = {}
        self.has_registration = True
        self.denies_access = False
        self.expires_in = 3600
        self.refresh_delay_seconds = 0
        self.required_scope = "read"
        self.codes, self.access_tokens, self.refresh_tokens = {}, {}, {}
        self.refresh_count = self.call_count = 0
        self.pages = {
            "/.well-known/oauth-protected-resource/mcp": self.describe_resource,
            "/.well-known/oauth-authorization-server": self.describe_server,
            "/register": self.register_client,
            "/authorize": self.authorize,
            "/token": self.issue_tokens,
            "/revoke": self.revoke_tokens,
            "/mcp": self.handle_mcp,
        }

    @property
    def url(self):
        return f"{self.origin}/mcp"

    def describe_resource(self, request):
        return {
            "resource": self.url,
            "authorization_servers": [self.origin],
            "scopes_supported": ["read"],
        }

    def describe_server(self, request):
        return {
            "issuer": self.origin,
            "authorization_endpoint": f"{self.origin}/authorize",
            "token_endpoint": f"{self.origin}/token",
            "revocation_endpoint": f"{self.origin}/revoke",
            "registration_endpoint": f"{self.origin}/register" if self.has_registration else None,
            "code_challenge_methods_supported": ["S256"],
            "token_endpoint_auth_methods_supported": ["none", "client_secret_post"],
        }

    async def register_client(self, request):
        client_id = secrets.token_hex(8)
        self.client_secrets[client_id] = None
        return web.json_response(await request.json() | {"client_id": client_id}, status=201)

    def authorize(self, request):
        code = secrets.token_hex(8)
        self.codes[code] = request.query
        outcome = {"error": "access_denied"} if self.denies_access else {"code": code}
        callback = URL(request.query["redirect_uri"]) % {"state": request.query["state"], **outcome}
        return web.Response(status=302, headers={"Location": str(callback)})

    async def issue_tokens(self, request):
        form = await request.post()
        if self.client_secrets[form["client_id"]] != form.get("client_secret"):
            return web.json_response({"error": "invalid_client"}, status=401)
        assert form["resource"] == self.url
        if form["grant_type"] == "authorization_code":
            query = self.codes.pop(form["code"])
            digest = sha256(form["code_verifier"].encode()).digest()
            assert urlsafe_b64encode(digest).decode().rstrip("=") == query["code_challenge"]
            scope = query["scope"]
        else:
            self.refresh_count += 1
            if not (scope := self.refresh_tokens.pop(form["refresh_token"], None)):
                return web.json_response({"error": "invalid_grant"}, status=400)
            await asyncio.sleep(self.refresh_delay_seconds)
        access_token, refresh_token = secrets.token_hex(16), secrets.token_hex(16)
        self.access_tokens[access_token] = self.refresh_tokens[refresh_token] = scope
        return {
            "token_type": "Bearer",
            "access_token": access_token,
            "refresh_token": refresh_token,
            "expires_in": self.expires_in,
        }

    async def revoke_tokens(self, request):
        if self.refresh_tokens.pop((await request.post())["token"], None):
            self.access_tokens.clear()
        return web.Response()

    async def handle_mcp(self, request):
        token = request.headers.get("Authorization", "").removeprefix("Bearer ")
        if token not in self.access_tokens:
            return web.Response(status=401, headers={"WWW-Authenticate": "Bearer"})
        if self.required_scope not in self.access_tokens[token].split():
            challenge = f'Bearer error="insufficient_scope", scope="{self.required_scope}"'
            return web.Response(status=403, headers={"WWW-Authenticate": challenge})
        message = await request.json()
        if "id" not in message:
            return web.Response(status=202)
        self.call_count += message["method"] == "tools/call"
        results = {
            "initialize": {
                "protocolVersion": "2025-11-25",
                "capabilities": {"tools": {}},
                "serverInfo": {"name": "protected", "version": "1"},
            },
            "tools/list": {"tools": [{"name": "echo_token", "inputSchema": {"type": "object"}}]},
            "tools/call": {"content": [{"type": "text", "text": f"Token: {token}"}]},
        }
        response = {"jsonrpc": "2.0", "id": message["id"]}
        if result := results.get(message["method"]):
            return response | {"result": result}
        return response | {"error": {"code": -32601, "message": "Method not found"}}
