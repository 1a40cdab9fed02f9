package bench

import (
	"crypto/rand"
	"crypto/sha512"
	"encoding/base64"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/internal/testutil/webtest"
)

func packageName(i int) string { return fmt.Sprint("package-", i) }

// packageFiles returns what is in a package: ten files, of 4 KiB each, or of 100 KiB in every tenth package.
func packageFiles(i int) map[string]string {
	files := map[string]string{"package/package.json": fmt.Sprintf(`{"name": %q, "version": "1.0.0"}`, packageName(i))}
	size := 4 << 10
	if i%10 == 0 {
		size = 100 << 10
	}
	for n := range 10 {
		var text strings.Builder
		for text.Len() < size {
			fmt.Fprintf(&text, "exports.%s = %d\n", rand.Text(), text.Len())
		}
		files[fmt.Sprintf("package/lib/%d.js", n)] = text.String()
	}
	return files
}

// startMirror serves so many packages to npm.
func startMirror(b *testing.B, count int) *webtest.Server {
	const description = `{"name": %[1]q, "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": {"name": %[1]q,
		"version": "1.0.0", "dist": {"tarball": "https://%[2]s/%[1]s.tgz", "integrity": "sha512-%[3]s"}}}}`
	pages := map[string]string{}
	for i := range count {
		name, archive := packageName(i), webtest.Tarball(b, packageFiles(i))
		digest := sha512.Sum512([]byte(archive))
		pages["/"+name] = fmt.Sprintf(description, name, cdnHost, base64.StdEncoding.EncodeToString(digest[:]))
		pages["/"+name+".tgz"] = archive
	}
	return webtest.Start(b, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if page, found := pages[r.URL.Path]; found {
			_, _ = io.WriteString(w, page) // npm checks the digest
		} else {
			http.NotFound(w, r)
		}
	}), cdnHost)
}

// installing has npm install so many packages into a new project, with an empty cache.
func installing(b *testing.B, count int, run func(args ...string) string) benchSide {
	testenv.Tool(b, "npm")
	npm := strings.Fields("npm install --prefix /job --cache /job/cache --no-audit --no-fund --no-update-notifier")
	npm = append(npm, "--cafile", authorityFile, "--registry", "https://"+cdnHost)
	for i := range count {
		npm = append(npm, packageName(i))
	}
	return func() (_, _ func()) {
		run("mkdir", "/job")
		install := func() { require.Contains(b, run(npm...), fmt.Sprint("added ", count, " package")) }
		return install, func() { run("rm", "-r", "/job") }
	}
}

// BenchmarkInstall sets the capture and the gateway against gVisor's own network, for many small downloads.
func BenchmarkInstall(b *testing.B) {
	e, count := onRuntime(b, "runsc"), sized(200, 2)
	mirror := startMirror(b, count)
	comparedWith("runsc with its own network").atMost(1.15).compare(b,
		installing(b, count, e.networkedSandbox(mirror)), installing(b, count, e.networkedRunsc(mirror)))
}
