// A real OpenID provider on loopback, which gives each client signed access tokens.
// Arguments: a JSON file with `port`, `keys` and each client's `claims`.
import { readFileSync } from "node:fs";
import Provider from "oidc-provider";

const { port, keys, claims } = JSON.parse(readFileSync(process.argv[2]));

new Provider(`http://127.0.0.1:${port}`, {
  jwks: { keys },
  clients: Object.keys(claims).map((name) => ({
    client_id: name,
    client_secret: `secret of ${name}`,
    grant_types: ["client_credentials"],
    redirect_uris: [],
    response_types: [],
  })),
  features: {
    devInteractions: { enabled: false },
    clientCredentials: { enabled: true },
    resourceIndicators: {
      enabled: true,
      getResourceServerInfo: (_, resource) => ({
        scope: "llm mail",
        audience: resource.replace("urn:api:", ""),
        accessTokenFormat: "jwt",
        jwt: { sign: { alg: keys[0].alg } },
      }),
    },
  },
  ttl: { ClientCredentials: 600 },
  extraTokenClaims: (_, token) => claims[token.clientId],
}).listen(port, "127.0.0.1");
