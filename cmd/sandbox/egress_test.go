//go:build linux

package main

import (
	"crypto/rand"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/internal/testenv"
	"github.com/sandbox/sandbox/internal/webtest"
)

// Each of these prints the answer from $URL, to which it sends $KEY.
var clients = map[string]string{
	"curl": `curl -sS -H "Authorization: Bearer $KEY" $URL`,
	"node": `node -e 'fetch(process.env.URL, {headers: {authorization: "Bearer " + process.env.KEY}}).then(r => r.text()).then(t => process.stdout.write(t))'`,
	"python3": `python3 -c '
import os, ssl, urllib.request as u
strict = ssl.create_default_context()
strict.verify_flags |= ssl.VERIFY_X509_STRICT
print(u.urlopen(u.Request(os.environ["URL"], headers={"Authorization": "Bearer " + os.environ["KEY"]}), context=strict).read().decode(), end="")'`,
	"java": `cat >/tmp/F.java <<-'END'
		import java.net.URI; import java.net.http.*;
		class F { public static void main(String[] a) throws Exception {
			var request = HttpRequest.newBuilder(URI.create(System.getenv("URL"))).header("Authorization", "Bearer " + System.getenv("KEY"));
			System.out.print(HttpClient.newHttpClient().send(request.build(), HttpResponse.BodyHandlers.ofString()).body());
		} }
	END
	java /tmp/F.java`,
	"openssl": `openssl s_client -connect api.test:443 -x509_strict -verify_return_error -verify_hostname api.test </dev/null >/dev/null &&
		echo accepted`,
}

// sweep looks for a value, which it is given backwards, in all that a guest can read of itself.
const sweep = `python3 - <<'END'
import base64, glob, os, re
wanted = os.environ["BACKWARDS"].encode()
def holds(data):
    return wanted in data[::-1] or any(wanted in base64.b64decode(t[:len(t) // 4 * 4])[::-1] for t in re.findall(rb"Basic ([\w+/]{8,})", data))
for path in glob.glob("/proc/[0-9]*/environ") + glob.glob("/tmp/**", recursive=True) + glob.glob("/dev/.sandbox-trust/*"):
    try:
        if holds(open(path, "rb").read()): print("found in", path)
    except OSError: pass
print("swept")
END`

func TestRealClients(t *testing.T) {
	secret := "dummy-" + rand.Text()
	mock := webtest.Start(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_, password, _ := r.BasicAuth()
		switch {
		case r.Header.Get("Authorization") != "Bearer "+secret && password != secret:
			w.Header().Set("WWW-Authenticate", "Basic")
			w.WriteHeader(http.StatusUnauthorized)
		case strings.HasSuffix(r.URL.Path, "/info/refs"):
			fmt.Fprintln(w, strings.Repeat("1", 40)+"\trefs/heads/main")
		case r.URL.Path == "/echo":
			fmt.Fprintln(w, r.Header, password)
		default:
			fmt.Fprintln(w, "accepted")
		}
	}), "api.test")
	authority := filepath.Join(t.TempDir(), "ca.pem")
	require.NoError(t, os.WriteFile(authority, mock.Authority, 0o644))

	onEachEngine(t, func(u *user, provider string) {
		u.env = append(u.env, "KEY="+secret)
		run := func(script string, flags ...string) outcome {
			args := append([]string{
				"run", provider, "--allow=api.test", "--route=api.test=" + mock.Address, "--upstream-ca", authority,
				"--secret=KEY@api.test", "-e", "URL=https://api.test/",
			}, flags...)
			return u.run(append(args, "sh", "-c", script)...)
		}
		for program, script := range clients {
			testenv.Tool(u, program)
			got := run(script)
			assert.Equal(u, "accepted\n", got.stdout, "%s: %s", program, got.stderr)
		}
		got := run(`git ls-remote https://x:$KEY@api.test/repo`)
		assert.Contains(u, got.stdout, "refs/heads/main", got.stderr)

		got = run(`curl -sS https://other.test`)
		const denial = "sandbox: egress to other.test:443 denied: the egress policy does not allow it\n"
		assert.Equal(u, outcome{0, denial, denial}, got)

		var backwards []byte
		for _, letter := range []byte(secret) {
			backwards = append([]byte{letter}, backwards...)
		}
		got = run(`curl -sS -u x:$KEY ${URL}echo >/tmp/echoed; grep -c '\*\*\*' /tmp/echoed; `+sweep, "-e", "BACKWARDS="+string(backwards))
		assert.Equal(u, "1\nswept\n", got.stdout, got.stderr)
	})
}
