package providertest

import (
	"path/filepath"
	"strings"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/internal/proto/cabundle"
	"github.com/sandbox/sandbox/internal/testutil/gobuild"
	"github.com/sandbox/sandbox/internal/testutil/imagetest"
	"github.com/sandbox/sandbox/snapshot"
)

const (
	debianBundle = "/etc/ssl/certs/ca-certificates.crt"
	redHatBundle = "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem"
	javaStore    = "/usr/lib/jvm/jdk/lib/security/cacerts"
)

// trustLayouts returns the ways in which images keep roots, by the path of the bundle that programs end up reading.
func trustLayouts(roots string) map[string]layer {
	return map[string]layer{
		debianBundle: {
			file(debianBundle[1:], 0o644, roots),
			imagetest.Symlink("etc/ssl/cert.pem", "certs/ca-certificates.crt"), // as on Alpine
			file(javaStore[1:], 0o644, string(cabundle.KeyStore([]byte(roots)))),
		},
		redHatBundle: {
			file(redHatBundle[1:], 0o444, roots),
			file("etc/pki/ca-trust/source/anchors/README", 0o644, ""),
			imagetest.Symlink("etc/pki/tls/certs/ca-bundle.crt", redHatBundle),
			imagetest.Symlink("etc/ssl/certs", "../pki/tls/certs"),
		},
		"none": {file("README", 0o644, "")},
	}
}

// inspectedSpec returns a spec whose guest has the suite's HTTP client, the given trust stores, and a gateway that
// opens TLS.
func (e *env) inspectedSpec(layout string) (_ sandbox.Spec, roots string) {
	mock, _ := e.startEchoServer()
	program := filepath.Join(e.TempDir(), "fetch")
	require.NoError(e, gobuild.Build(e.ctx, fetchPackage, program, false))
	roots = string(mock.Authority)
	client := layer{file("bin/fetch", 0o755, readText(e, program))}
	return sandbox.Spec{
		Image:  e.imageWith(ocispec.ImageConfig{}, client, trustLayouts(roots)[layout]),
		Egress: egress.Policy{Allow: []string{"api.test"}, Routes: mock.Routes(), InspectAll: true},
	}, roots
}

// assertTrustsGateway runs a client with no environment, as under sudo.
func (b testSandbox) assertTrustsGateway() {
	b.Helper()
	assert.Equal(b, "200 api.test [] ", b.output(shell("busybox env -i /bin/fetch https://api.test")))
}

// trustedGateway checks that the gateway's authority is in the stores themselves.
func trustedGateway(e *env) {
	for layout := range trustLayouts("") {
		spec, roots := e.inspectedSpec(layout)
		b := e.create(spec)
		b.assertTrustsGateway()
		assert.NotContains(e, b.output(guest("env")), "JAVA_TOOL_OPTIONS", "Java would print a line at each start")
		authority := b.read(cabundle.Anchor)
		switch layout {
		case debianBundle:
			assert.Contains(e, b.read(javaStore), string(cabundle.Certificates([]byte(authority))[0]))
		case redHatBundle:
			assert.Equal(e, authority, b.read(cabundle.OtherAnchors[0]))
		default:
			continue
		}
		assert.True(e, strings.HasPrefix(b.read(layout), roots) && strings.HasSuffix(b.read(layout), authority), layout)
	}
}

// savedChanges takes a snapshot, and lists how it differs from an earlier one.
func (b testSandbox) savedChanges(since snapshot.ID) []string {
	b.Helper()
	return b.diff(since, b.snapshot(sandbox.SnapshotOptions{}))
}

// unsavedAuthority checks that a snapshot has the guest's own changes to a store, and nothing else but directories
// that the image has.
func unsavedAuthority(e *env) {
	for layout, dirs := range map[string]string{
		redHatBundle: `pki[a-z/-]*`, debianBundle: `ssl|ssl/certs`, "none": ``,
	} {
		spec, _ := e.inspectedSpec(layout)
		untouched := e.create(sandbox.Spec{Image: spec.Image}).snapshot(sandbox.SnapshotOptions{})
		for _, change := range e.create(spec).savedChanges(untouched) {
			assert.Regexp(e, `^\w+ /(etc|etc/(`+dirs+`)|usr|usr/lib[a-z/]*)$`, change, layout)
			assert.NotContains(e, change, "cacerts")
		}
	}

	spec, roots := e.inspectedSpec(debianBundle)
	offline := sandbox.Spec{Image: spec.Image}
	assertSaved := func(b testSandbox, bundle string) {
		e.Helper()
		offline.From = b.snapshot(sandbox.SnapshotOptions{})
		resumed := e.create(offline)
		assert.Equal(e, bundle, resumed.read(debianBundle))
		assert.Equal(e, []string{"ca-certificates.crt"}, resumed.listNames("/etc/ssl/certs"))
	}
	b := e.create(spec)
	b.output(shell("echo mine >>" + debianBundle))
	assertSaved(b, roots+"mine\n")

	b = e.create(offline)
	b.output(shell("echo earlier >" + debianBundle))
	require.NoError(e, b.SetEgress(e.ctx, spec.Egress))
	b.assertTrustsGateway()
	assertSaved(b, "earlier\n")
}
