//go:build linux

package main

import (
	"crypto/rand"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/internal/testutil/imagetest"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/internal/testutil/webtest"
)

// Each of these prints "accepted", which it gets from $HOST. It is told only
// where that is and what its key is: nothing of proxies or authorities.
var clients = map[string]string{
	"curl": `curl -sS -H "Authorization: Bearer $KEY" https://$HOST/`,
	"node": `node -e 'fetch("https://" + process.env.HOST, {headers: {authorization: "Bearer " + process.env.KEY}})
		.then(r => r.text()).then(t => process.stdout.write(t))'`,
	"python3": `python3 -c '
import os, ssl, urllib.request as u
strict = ssl.create_default_context()
strict.verify_flags |= ssl.VERIFY_X509_STRICT
request = u.Request("https://" + os.environ["HOST"], headers={"Authorization": "Bearer " + os.environ["KEY"]})
print(u.urlopen(request, context=strict).read().decode(), end="")'`,
	"java": `cat >F.java <<-'END'
		import java.net.URI; import java.net.http.*;
		class F { public static void main(String[] a) throws Exception {
			var request = HttpRequest.newBuilder(URI.create("https://" + System.getenv("HOST"))).header("Authorization", "Bearer " + System.getenv("KEY"));
			System.out.print(HttpClient.newHttpClient().send(request.build(), HttpResponse.BodyHandlers.ofString()).body());
		} }
	END
	java $([ $HOST = api.test ] || echo $ALL_ROOTS) F.java`,
	"openssl": `openssl s_client -connect $HOST:443 -x509_strict -verify_return_error -verify_hostname $HOST </dev/null >/dev/null && echo accepted`,
	"git":     `git clone -q https://x:$KEY@$HOST/git clone && cat clone/greeting`,
}

var packageManagers = map[string]string{
	"pip3": `python3 -m pip install -q --disable-pip-version-check -i https://x:$KEY@$HOST/pip -t . greeting && python3 -m greeting`,
	"npm": `printf "//$HOST/npm/:_authToken=$KEY\ncafile=/opt/roots/ca.pem\n" >.npmrc && echo {} >package.json
		npm install --fetch-retries 0 --no-audit --no-update-notifier --registry https://$HOST/npm/ greeting >&2 && node node_modules/greeting`,
	"go": `GOPROXY=https://x:$KEY@$HOST/go GONOSUMDB=example.test GOMODCACHE=$PWD/cache /opt/go/bin/go mod download example.test/greeting@v1.0.0
		cat cache/example.test/greeting@v1.0.0/greeting`,
	"mvn": `cat >pom.xml <<-END
		<project><modelVersion>4.0.0</modelVersion><artifactId>child</artifactId>
		<parent><groupId>test</groupId><artifactId>greeting</artifactId><version>1.0</version></parent>
		<repositories><repository><id>mirror</id><url>https://$HOST/maven</url></repository></repositories></project>
	END
	echo "<settings><servers><server><id>mirror</id><username>x</username><password>$KEY</password></server></servers></settings>" >settings.xml
	MAVEN_OPTS=$ALL_ROOTS mvn -B -q -s settings.xml -Dmaven.repo.local=local validate >&2 && grep -o accepted local/test/greeting/1.0/*.pom`,
	"cargo": `mkdir src && touch src/lib.rs
		printf '[package]\nname = "child"\nversion = "1.0.0"\n[dependencies]\ngreeting = { version = "1", registry = "mirror" }\n' >Cargo.toml
		export CARGO_HOME=$PWD/home CARGO_REGISTRIES_MIRROR_INDEX=sparse+https://$HOST/cargo/ CARGO_REGISTRIES_MIRROR_TOKEN="Bearer $KEY"
		CARGO_REGISTRY_GLOBAL_CREDENTIAL_PROVIDERS=cargo:token PATH=/opt/rust/bin:$PATH cargo fetch -q && grep -o accepted home/registry/src/*/greeting-1.0.0/src/lib.rs`,
}

const aptInstall = `rm -rf /etc/apt/sources.list.d; echo "deb [trusted=yes] https://x:$KEY@$HOST/apt ./" >/etc/apt/sources.list
	apt-get update >&2 && apt-get install -y --reinstall greeting >&2 && cat /greeting`

// A web is two mock hosts. api.test wants a secret, so the gateway opens its
// TLS; open.test is tunnelled, and the guest knows it by a root of its own.
type web struct {
	// authority is the file of the mock's root. The host gets it as its own, since --upstream-ca would open both hosts' TLS.
	secret, authority string
	flags             []string
}

func startWeb(t *testing.T, handler http.Handler) web {
	secret, roots := "dummy-"+rand.Text(), t.TempDir()
	mock := webtest.Start(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_, password, _ := r.BasicAuth()
		switch {
		case r.Host == "api.test" && r.Header.Get("Authorization") != "Bearer "+secret && password != secret:
			w.Header().Set("WWW-Authenticate", `Basic realm="mock"`)
			w.WriteHeader(http.StatusUnauthorized)
		case r.URL.Path == "/":
			fmt.Fprintln(w, "accepted")
		case r.URL.Path == "/echo":
			fmt.Fprintln(w, r.Header, password)
		default:
			handler.ServeHTTP(w, r)
		}
	}), "api.test", "open.test")
	authority := filepath.Join(roots, "ca.pem")
	require.NoError(t, os.WriteFile(authority, mock.Authority, 0o644))
	return web{secret, authority, []string{
		"--allow=api.test", "--allow=open.test", "--route=api.test=" + mock.Address, "--route=open.test=" + mock.Address,
		"--secret=KEY@api.test",
		"--bind", roots + ":/opt/roots", "-e", "SSL_CERT_FILE=/opt/roots/ca.pem",
		"-e", "NODE_EXTRA_CA_CERTS=/opt/roots/ca.pem",
		"-e", "ALL_ROOTS=-Djavax.net.ssl.trustStore=/dev/.sandbox-trust/roots.jks",
	}}
}

func (w web) args(u *user, script string, flags ...string) []string {
	u.env = append(u.env, "KEY="+w.secret, "SSL_CERT_FILE="+w.authority)
	return append(append(append([]string{"run"}, w.flags...), flags...), "sh", "-c", script)
}

// onBothHosts runs a client against each, in a directory of its own.
func onBothHosts(script string) string {
	return "for HOST in api.test open.test; do export HOST; (cd $(mktemp -d)\n" + script + "\n); done"
}

func TestRealClients(t *testing.T) {
	w := startWeb(t, webtest.PackageMirror(t))
	onEachEngine(t, func(u *user, provider string) {
		for program, script := range clients {
			testenv.Tool(u, program)
			got := u.run(w.args(u, onBothHosts(script), provider)...)
			assert.Equal(u, "accepted\naccepted\n", got.stdout, "%s: %s", program, got.stderr)
		}
		got := u.run(w.args(u, onBothHosts(`curl -sSv https://$HOST 2>&1 | grep -Eo 'issuer: CN=(sandbox|mock)'`),
			provider)...)
		assert.Equal(u, "issuer: CN=sandbox\nissuer: CN=mock\n", got.stdout)

		const denial = "sandbox: egress to other.test:443 denied: the egress policy does not allow it\n"
		told := strings.TrimSuffix(denial, "\n") + "; allow it with --allow other.test\n"
		assert.Equal(u, outcome{0, denial, told}, u.run(w.args(u, "curl -sS https://other.test", provider)...))

		got = u.run("run", provider, "curl", "-s", "https://other.test:8443")
		assert.Equal(u, outcome{7, "", "sandbox: egress to other.test:8443 denied: the sandbox has no egress policy; " +
			"allow it with --allow other.test:8443\n"}, got)
	})
}

func hostOutput(t *testing.T, program string, args ...string) string {
	output, err := exec.CommandContext(t.Context(), testenv.Tool(t, program), args...).Output()
	require.NoError(t, err)
	return strings.TrimSpace(string(output))
}

func debianImage(t *testing.T) string {
	rootfs, err := os.ReadFile(testenv.Image(t, "debian.tar"))
	require.NoError(t, err)
	return imagetest.Write(t, imagetest.Image{Layers: [][]byte{rootfs}})
}

func TestPackageManagers(t *testing.T) {
	w, u, debian := startWeb(t, webtest.PackageMirror(t)), newUser(t), debianImage(t)
	// These two are often installed in a home directory, which the host image does not show.
	goRoot, rustRoot := hostOutput(t, "go", "env", "GOROOT"), hostOutput(t, "rustc", "--print", "sysroot")
	for _, provider := range []string{"--provider=gvisor", "--provider=runc"} {
		for program, script := range packageManagers {
			testenv.Tool(t, program)
			got := u.run(w.args(u, onBothHosts(script), provider, "--bind", goRoot+":/opt/go",
				"--bind", rustRoot+":/opt/rust")...)
			assert.Equal(t, "accepted\naccepted\n", got.stdout, "%s %s: %s", program, provider, got.stderr)
		}
		got := u.run(w.args(u, onBothHosts(aptInstall), provider, "--image", debian)...)
		assert.Equal(t, "accepted\naccepted\n", got.stdout, "apt %s: %s", provider, got.stderr)
	}
}

// Each event waits for the guest to acknowledge the one before, so any that is held back is a hang.
func TestEventsAreNotHeldBack(t *testing.T) {
	silence, acknowledged := time.Second, make(chan struct{}, 1)
	if testenv.Full() {
		silence = 5*time.Minute + 10*time.Second
	}
	w := startWeb(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/ack" {
			acknowledged <- struct{}{}
			return
		}
		w.Header().Set("Content-Type", "text/event-stream")
		for i, pause := range []time.Duration{0, 0, silence} {
			time.Sleep(pause)
			fmt.Fprintf(w, "data: %d\n\n", i)
			_ = http.NewResponseController(w).Flush() // the guest's output says whether it arrived
			select {
			case <-acknowledged:
			case <-r.Context().Done():
				return
			}
		}
	}))
	const script = `curl -sSN -H "Authorization: Bearer $KEY" https://api.test/events |
		while read -r event && read -r blank; do echo $event; curl -sS https://open.test/ack; done`
	onEachEngine(t, func(u *user, provider string) {
		assert.Equal(u, outcome{0, "data: 0\ndata: 1\ndata: 2\n", ""}, u.run(w.args(u, script, provider)...))
	})
}
