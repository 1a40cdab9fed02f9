package bench

import (
	"fmt"
	"io"
	"net/http"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/internal/testutil/webtest"
)

const (
	cdnHost = "cdn.test"
	// authorityFile is where a guest has the certificate of a mock's authority.
	authorityFile = "/ca.pem"
)

// startCDN answers each request with as many bytes as its path says.
func startCDN(b *testing.B) *webtest.Server {
	return webtest.Start(b, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		size, _ := strconv.ParseInt(r.URL.Path[1:], 10, 64)
		_, _ = io.CopyN(w, zeros{}, size) // the client counts
	}), cdnHost)
}

// networkedSandbox creates a sandbox that has the host's programs, and may reach mock as cdnHost. The result runs a
// command there, and returns the output.
func (e engine) networkedSandbox(mock *webtest.Server) func(args ...string) string {
	e.spec.Image, e.spec.Egress = "host", egress.Policy{Allow: []string{cdnHost}, Routes: mock.Routes()}
	sb := e.create()
	require.NoError(e.b, sb.Files().WriteFile(e.b.Context(), authorityFile, mock.Authority, 0))
	return func(args ...string) string {
		result, err := sb.Exec(e.b.Context(), sandbox.Cmd{Args: args})
		require.NoError(e.b, err)
		require.Zero(e.b, result.ExitCode, "%s%s", result.Stdout, result.Stderr)
		return string(result.Stdout)
	}
}

// A download is so many bytes that curl fetches over TLS.
type download int

func (size download) with(b *testing.B, run func(args ...string) string, options ...string) benchSide {
	curl := strings.Fields("curl -sS --http1.1 --noproxy * -o /dev/null -w %{size_download}")
	curl = append(append(curl, options...), fmt.Sprintf("https://%s/%d", cdnHost, size))
	return always(func() { require.Equal(b, fmt.Sprint(size), run(curl...)) })
}

func (size download) in(e engine, mock *webtest.Server) benchSide {
	return size.with(e.b, e.networkedSandbox(mock), "--cacert", authorityFile)
}

func (size download) inBareRunsc(e engine, mock *webtest.Server) benchSide {
	return size.with(e.b, e.networkedRunsc(mock), "--cacert", authorityFile)
}

func (size download) onHost(b *testing.B, mock *webtest.Server) benchSide {
	run := func(args ...string) string { return runOnHost(b, args[0], args[1:]...) }
	return size.with(b, run, "--cacert", writeFile(b, string(mock.Authority)), "--connect-to", "::"+mock.Address)
}

// BenchmarkDownload has curl fetch through a guest's capture and the gateway.
func BenchmarkDownload(b *testing.B) {
	mock, curl := startCDN(b), download(sized(256, 1)*mebibyte)
	onEachEngine(b, func(b *testing.B, e engine) {
		comparedWith("curl on the host").atMost(pick(e, 1.7, 3.5)).compare(b, curl.in(e, mock), curl.onHost(b, mock))
	})
}
