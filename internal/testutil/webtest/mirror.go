package webtest

import (
	"bytes"
	"compress/gzip"
	"crypto/sha256"
	"fmt"
	"maps"
	"net/http"
	"net/http/cgi"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/internal/testutil/imagetest"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
)

// Tarball returns a compressed tar archive of files, which maps names to contents.
func Tarball(t testing.TB, files map[string]string) string {
	var entries []imagetest.Entry
	for name, text := range files {
		entries = append(entries, imagetest.File(name, 0o644, text))
	}
	var archive bytes.Buffer
	w := gzip.NewWriter(&archive)
	_, err := w.Write(imagetest.Tar(t, entries...))
	require.NoError(t, err)
	require.NoError(t, w.Close())
	return archive.String()
}

// buildMirror is a shell script that makes a Debian package, and two git repositories. The one named "outer" has the
// other as a submodule, and a file that is in LFS.
const buildMirror = `
	mkdir -p deb/DEBIAN
	echo accepted >deb/greeting
	printf '%s\n' 'Package: greeting' 'Version: 1.0' 'Architecture: all' 'Maintainer: test <test@example.test>' \
		'Description: greets' >deb/DEBIAN/control
	dpkg-deb --root-owner-group --build deb greeting.deb

	commit() { git -c user.name=test -c user.email=test@example.test commit -qm one; }
	git init -q git
	(cd git; echo accepted >greeting; git add .; commit)
	git init -q outer
	cd outer
	echo 'large filter=lfs diff=lfs merge=lfs -text' >.gitattributes
	digest=$(echo accepted | sha256sum | cut -d ' ' -f 1)
	printf '%s\n' 'version https://git-lfs.github.com/spec/v1' "oid sha256:$digest" 'size 9' >large
	printf '[submodule "inner"]\npath = inner\nurl = ../git\n' >.gitmodules
	git add .
	git update-index --add --cacheinfo "160000,$(git -C ../git rev-parse HEAD),inner"
	commit`

// PackageMirror serves one package, named "greeting", to each package manager and to git, and one page to browsers.
func PackageMirror(t *testing.T) http.Handler {
	dir := t.TempDir()
	build := exec.CommandContext(t.Context(), "sh", "-ec", buildMirror)
	build.Dir, build.Env = dir, []string{"PATH=" + os.Getenv("PATH")}
	output, err := build.CombinedOutput()
	require.NoError(t, err, "%s", output)
	read := func(name string) string {
		data, err := os.ReadFile(filepath.Join(dir, name))
		require.NoError(t, err)
		return string(data)
	}
	sum := func(text string) string { return fmt.Sprintf("%x", sha256.Sum256([]byte(text))) }

	deb := read("greeting.deb")
	index := fmt.Sprintf("%sFilename: greeting.deb\nSize: %d\nSHA256: %s\n", read("deb/DEBIAN/control"), len(deb),
		sum(deb))
	crate := Tarball(t, map[string]string{
		"greeting-1.0.0/Cargo.toml": "[package]\nname = \"greeting\"\nversion = \"1.0.0\"\n",
		"greeting-1.0.0/src/lib.rs": `pub const TEXT: &str = "accepted";`,
	})
	const goMod = "module example.test/greeting\n"
	files := map[string]string{
		"/npm/greeting": `{"name": "greeting", "dist-tags": {"latest": "1.0.0"},
			"versions": {"1.0.0": {"name": "greeting", "version": "1.0.0",
			"dist": {"tarball": "https://HOST/npm/greeting.tgz"}}}}`,
		"/npm/greeting.tgz": Tarball(t, map[string]string{
			"package/package.json": `{"name": "greeting", "version": "1.0.0"}`,
			"package/index.js":     "console.log('accepted')",
		}),

		"/go/example.test/greeting/@v/v1.0.0.info": `{"Version": "v1.0.0"}`,
		"/go/example.test/greeting/@v/v1.0.0.mod":  goMod,
		"/go/example.test/greeting/@v/v1.0.0.zip": Zip(t, map[string]string{
			"example.test/greeting@v1.0.0/go.mod": goMod, "example.test/greeting@v1.0.0/greeting": "accepted\n",
		}),

		"/apt/Release": fmt.Sprintf("Date: Thu, 01 Jan 2026 00:00:00 UTC\nSHA256:\n %s %d Packages\n", sum(index),
			len(index)),
		"/apt/Packages": index, "/apt/greeting.deb": deb,

		"/maven/test/greeting/1.0/greeting-1.0.pom": `<project><modelVersion>4.0.0</modelVersion><groupId>test</groupId>
			<artifactId>greeting</artifactId><version>1.0</version>
			<packaging>pom</packaging><name>accepted</name></project>`,

		"/outer.git/info/lfs/objects/batch": `{"objects": [{"oid": "` + sum("accepted\n") + `", "size": 9,
			"actions": {"download": {"href": "https://HOST/large"}}}]}`,
		"/large": "accepted\n",

		"/page.html": `<html><script>document.title = "accepted" + location.search</script></html>`,

		"/cargo/config.json": `{"dl": "https://HOST/cargo", "auth-required": true}`,
		"/cargo/gr/ee/greeting": `{"name": "greeting", "vers": "1.0.0", "deps": [], "features": {}, "cksum": "` +
			sum(crate) + `"}`,
		"/cargo/greeting/1.0.0/download": crate,
	}
	maps.Copy(files, PythonIndex(t, "/pip", "print('accepted')"))
	git := &cgi.Handler{
		Path: testenv.Tool(t, "git"), Args: []string{"http-backend"},
		Env: []string{"GIT_PROJECT_ROOT=" + dir, "GIT_HTTP_EXPORT_ALL=1"},
	}
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		text, found := files[filepath.Clean(r.URL.Path)]
		if !found {
			text, found = files[r.URL.Path]
		}
		switch {
		case strings.HasPrefix(r.URL.Path, "/git/"), strings.HasPrefix(r.URL.Path, "/outer/"):
			git.ServeHTTP(w, r)
		case found:
			if strings.HasSuffix(r.URL.Path, "/batch") {
				w.Header().Set("Content-Type", "application/vnd.git-lfs+json")
			}
			fmt.Fprint(w, strings.Replace(text, "https://HOST/", "https://"+r.Host+"/", 1))
		default:
			http.NotFound(w, r)
		}
	})
}
