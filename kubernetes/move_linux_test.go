//go:build sandbox_kubernetes

package kubernetes_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gocloud.dev/blob/fileblob"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/gvisor"
	"github.com/sandbox/sandbox/internal/testutil/clustertest"
	"github.com/sandbox/sandbox/internal/testutil/imagetest"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/kubernetes"
	"github.com/sandbox/sandbox/provider"
	"github.com/sandbox/sandbox/snapshot"
	"github.com/sandbox/sandbox/snapshot/cloud"
)

func TestAProjectMovesBetweenGVisorAndTheCluster(t *testing.T) {
	bucket, err := fileblob.OpenBucket(t.TempDir(), nil)
	require.NoError(t, err)
	defer bucket.Close()
	key, err := snapshot.NewKey()
	require.NoError(t, err)
	image := clustertest.Push(t, busybox(t, imagetest.File("a", 0o644, ""), imagetest.File("b", 0o644, "")), "project")
	machine := func(engine provider.Provider) *sandbox.Manager {
		return openWith(t, sandbox.Config{
			Providers: []provider.Provider{engine}, DefaultImage: image,
			ShareNames: true, RemoteStore: func(string) snapshot.Remote { return cloud.Remote(bucket) },
			Snapshots: snapshot.Options{Key: key},
		})
	}
	local := machine(gvisor.New(gvisor.Options{Binary: testenv.Tool(t, "runsc")}))
	cluster := machine(kubernetes.New(clustertest.UnderRunsc(clustertest.Options(t))))
	resume := func(m *sandbox.Manager) sandbox.Sandbox {
		sb, err := m.Resume(t.Context(), "project", sandbox.Spec{})
		require.NoError(t, err)
		return sb
	}
	const note = "for dir in /root /src /data; do echo $1 >>$dir/log; done"

	sb := create(t, local, sandbox.Spec{
		Name: "project", Persistence: sandbox.Filesystem,
		Mounts: []sandbox.Mount{{Path: "/src"}, {Path: "/data", Volume: "data"}},
	})
	output(t, sb, "mkdir /root; rm /a; set gvisor; "+note)
	_, err = cluster.Resume(t.Context(), "project", sandbox.Spec{})
	require.ErrorIs(t, err, sandbox.ErrInUse)
	require.NoError(t, sb.Pause(t.Context()))

	sb = resume(cluster)
	assert.Equal(t, "kubernetes-gvisor", sb.Info().Provider)
	output(t, sb, "! test -e /a && rm /b && set cluster && "+note)
	_, err = try(t, local, sandbox.Spec{Mounts: []sandbox.Mount{{Path: "/data", Volume: "data"}}})
	require.ErrorIs(t, err, sandbox.ErrInUse)
	require.NoError(t, sb.Pause(t.Context()))

	sb = resume(local)
	assert.Equal(t, "gvisor cluster gvisor cluster gvisor cluster",
		output(t, sb, "echo $(cat /root/log /src/log /data/log; ls /a /b 2>/dev/null)"))
	require.NoError(t, sb.Close())
}
