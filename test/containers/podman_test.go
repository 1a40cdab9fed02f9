//go:build sandbox_containers && linux

package containers

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/sandbox/sandbox"
)

func podman(t *testing.T, w *world) {
	spec := w.spec
	spec.Name = "podman"
	spec.Persistence = sandbox.Filesystem
	g := w.create(t, spec)
	g.run("podman pull -q " + webImage)
	build(g, "podman")
	underThePolicy(g, w, "podman")
	g.run("podman run -d " + webImage + " httpd -f -p 8080 -h /www")
	g.assertServes(8080)

	g = w.pauseAndResume(g, spec.Name, sandbox.Spec{})
	assert.Equal(t, "200 authorized=false", g.run("podman run --rm --pull never "+builtImage+" busybox cat /fetched"))
}
