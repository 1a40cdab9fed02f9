package imagetest

import (
	"bufio"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"testing"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/internal/testutil/testenv"
)

// User and Password are the login that a private [Registry] accepts.
const (
	User     = "tester"
	Password = "dummy-password"

	passwordHash = "$2b$04$NC622WGRmB8rbijaaUwaTuVQvDIV0mx6psdRWK.vhJKeNZVU4UrNS" // bcrypt
)

// A Registry is the reference registry server, running on loopback.
type Registry struct {
	// Host is its address, and Storage its directory.
	Host, Storage string
	t             testing.TB
	cmd           *exec.Cmd
}

// listeningPattern finds the server's address in its log.
var listeningPattern = regexp.MustCompile(`listening on (127\.0\.0\.1:\d+)`)

// StartRegistry runs a registry until the test ends. A private registry requires [User] and [Password].
func StartRegistry(t testing.TB, private bool) *Registry {
	dir := t.TempDir()
	r := &Registry{Storage: filepath.Join(dir, "storage"), t: t}
	config := "version: 0.1\n"
	config += fmt.Sprintf("storage: {filesystem: {rootdirectory: %q}}\n", r.Storage)
	config += "http: {addr: '127.0.0.1:0'}\n"
	if private {
		logins := filepath.Join(dir, "htpasswd")
		require.NoError(t, os.WriteFile(logins, []byte(User+":"+passwordHash+"\n"), 0o600))
		config += fmt.Sprintf("auth: {htpasswd: {realm: test, path: %q}}\n", logins)
	}
	configFile := filepath.Join(dir, "config.yml")
	require.NoError(t, os.WriteFile(configFile, []byte(config), 0o600))

	r.cmd = exec.CommandContext(t.Context(), testenv.Tool(t, "docker-registry"), "serve", configFile)
	log, err := r.cmd.StderrPipe()
	require.NoError(t, err)
	require.NoError(t, r.cmd.Start())
	t.Cleanup(r.Stop)
	for lines := bufio.NewScanner(log); r.Host == ""; {
		require.True(t, lines.Scan(), "the registry did not start")
		if match := listeningPattern.FindStringSubmatch(lines.Text()); match != nil {
			r.Host = match[1]
		}
	}
	go io.Copy(io.Discard, log) //nolint:errcheck // the copy ends with the server
	return r
}

// Stop ends the server.
func (r *Registry) Stop() {
	_ = r.cmd.Process.Kill()
	_ = r.cmd.Wait()
}

// Push uploads a manifest or index with all that it refers to, and returns its reference.
func (r *Registry) Push(from *Layout, desc ocispec.Descriptor, repository, tag string) string {
	var document struct {
		Manifests, Layers []ocispec.Descriptor
		Config            *ocispec.Descriptor
	}
	from.Read(desc, &document)
	base := "http://" + r.Host + "/v2/" + repository
	for _, child := range document.Manifests {
		r.Push(from, child, repository, child.Digest.String())
	}
	if document.Config != nil {
		for _, blob := range append(document.Layers, *document.Config) {
			location := r.send(http.MethodPost, base+"/blobs/uploads/", "", "")
			r.send(http.MethodPut, location+"&digest="+blob.Digest.String(), "application/octet-stream",
				from.BlobPath(blob.Digest))
		}
	}
	r.send(http.MethodPut, base+"/manifests/"+tag, desc.MediaType, from.BlobPath(desc.Digest))
	return r.Host + "/" + repository + ":" + tag
}

// send makes a request that must succeed, and returns the response's Location header. The body is the file at path,
// unless path is empty.
func (r *Registry) send(method, url, mediaType, path string) (location string) {
	var body io.Reader
	if path != "" {
		file, err := os.Open(path)
		require.NoError(r.t, err)
		body = file // the client closes it
	}
	request, err := http.NewRequestWithContext(r.t.Context(), method, url, body)
	require.NoError(r.t, err)
	request.Close = true
	request.SetBasicAuth(User, Password)
	request.Header.Set("Content-Type", mediaType)
	response, err := http.DefaultClient.Do(request)
	require.NoError(r.t, err)
	defer response.Body.Close()
	answer, _ := io.ReadAll(response.Body)
	require.Less(r.t, response.StatusCode, 300, "%s %s: %s", method, url, answer)
	return response.Header.Get("Location")
}
