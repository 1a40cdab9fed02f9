package specfile

import (
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/provider"
)

// The files in testdata/v1 have every key of version 1, and must never be regenerated.
func inV1(name string) string { return filepath.Join("testdata", "v1", name) }

func TestAVersion1SpecFile(t *testing.T) {
	spec, _, err := LoadSpec(inV1("spec.yaml"))
	require.NoError(t, err)
	assert.Equal(t, sandbox.Spec{
		Isolation: sandbox.UserKernel | sandbox.MicroVM, Persistence: sandbox.Filesystem, Name: "dev", From: "abcdef",
		FilesOnly: true,
		Mounts:    []sandbox.Mount{{Path: "/cache", Volume: "pip"}, {Path: "/data", Snapshot: "123456"}},
		Provider:  "gvisor", Require: []sandbox.Feature{provider.Terminals}, Image: "dir:" + inV1("rootfs"), Pull: true,
		Env: map[string]string{"MODE": "test", "PORT": "8080"}, User: "nobody", Dir: "/src",
		Limits:   sandbox.Limits{Memory: 512 << 20, CPUs: 1.5, Processes: 256, Disk: sandbox.Unlimited},
		Lifetime: 10 * time.Minute, IdleTimeout: 90 * time.Second, Labels: map[string]string{"team": "research"},
		Binds: []sandbox.Bind{{Host: inV1("src"), Guest: "/src", Writable: true}}, AllowNewPrivileges: true,
		Egress: egress.Policy{
			Allow: []string{"@mirrors", "api.test"}, Deny: []string{"POST api.test/admin/*"}, AllowAll: true,
			Groups: map[string][]string{"mirrors": {"*.mirror.test"}},
			Routes: []egress.Route{{Host: "db.test:5432", Address: "192.0.2.1:5432"}},
			Secrets: []egress.Secret{
				{Name: "API_KEY", For: []string{"api.test"}, Headers: []string{"X-Token"}, Source: egress.Env("DUMMY_KEY")},
				{Name: "OTHER_KEY", Source: egress.File(inV1("other.key"))},
			},
			InspectAll: true, Strict: true, MaxConnections: 16, MaxBytes: 1 << 30, MaxTokens: 100_000,
		},
	}, spec)
}

func TestAVersion1ServerFile(t *testing.T) {
	server, err := LoadServer(inV1("server.yaml"))
	require.NoError(t, err)
	assert.Equal(t, Server{
		Version: 1, Listen: "127.0.0.1:3000", Domain: "sandboxes.test:3000", PublicPorts: true,
		TLS:  TLS{inV1("cert.pem"), inV1("key.pem")},
		Keys: map[string]Key{"research": {FromFile: "research.key"}, "support": {FromEnv: "DUMMY_KEY"}},
		Templates: map[string]Template{"base": {
			Spec{Image: "host", Egress: Egress{Allow: []string{"mirror.test"}}}, Pool{Min: 2, Max: 8, WarmUp: "echo ready"},
		}},
		Ceiling: Ceiling{Allow: []string{"*.open.test"}, AllowAll: true, Memory: 4 << 30, CPUs: 4},
		Limits: TenantLimits{Sandboxes: 10, Snapshots: 20, Volumes: 30, Timeout: Duration(time.Hour), Upload: 1 << 20,
			Requests: 1000},
		Budget: Budget{Sandboxes: 50, Memory: 32 << 30, CPUs: 16, Overcommit: 2.5},
		dir:    inV1(""),
	}, server)
}
