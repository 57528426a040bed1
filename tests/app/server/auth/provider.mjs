// A real OpenID provider on loopback. Arguments: its module, its port, a callback, and its keys.
const [module, port, callback, jwks] = process.argv.slice(2);
const { default: Provider } = await import(module);
const groups = { ana: ["staff", "vision"], eve: ["staff"] };

const provider = new Provider(`http://localhost:${port}`, {
  jwks: JSON.parse(jwks),
  clients: [
    { client_id: "treevault", client_secret: "hush", redirect_uris: [callback] },
    { client_id: "nightly", client_secret: "hush", grant_types: ["client_credentials"], response_types: [] },
  ],
  claims: { email: ["email", "email_verified"], profile: ["groups"] },
  pkce: { required: () => true },
  features: {
    devInteractions: { enabled: false },
    clientCredentials: { enabled: true },
    resourceIndicators: {
      enabled: true,
      getResourceServerInfo: (_, resource) =>
        ({ scope: "", audience: resource.replace("urn:", ""), accessTokenFormat: "jwt" }),
    },
  },
  findAccount: (_, sub) => ({
    accountId: sub,
    claims: () => ({ sub, email: `${sub}@example.com`, email_verified: true, groups: groups[sub] }),
  }),
});

provider.use(async (context, next) => {
  if (!context.path.startsWith("/interaction/")) return next();
  const accountId = context.query.who;
  if (!accountId) return (context.body = "<form><input name=who aria-label=Who></form>");
  const grant = new provider.Grant({ accountId, clientId: "treevault" });
  grant.addOIDCScope("openid email profile");
  const result = { login: { accountId }, consent: { grantId: await grant.save() } };
  context.redirect(await provider.interactionResult(context.req, context.res, result));
});
provider.listen(port, "127.0.0.1", () => console.log("listening"));
