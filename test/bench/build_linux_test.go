package bench

import (
	"crypto/rand"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/build"
	"github.com/sandbox/sandbox/internal/testutil/gobuild"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
)

// dockerfile has the steps of a small project. FIRST is new for each build that is not to be cached.
const dockerfile = `FROM scratch AS first
COPY rootfs /
ARG FIRST
RUN echo $FIRST >/first
WORKDIR /app
COPY source .
RUN dd if=/dev/urandom of=random bs=1048576 count=8
RUN for name in */*/*; do echo changed >>$name; done
FROM first
ENV MODE=release
COPY --from=first /app/random /release/
RUN true
CMD ["sh"]`

// BenchmarkBuild sets `sandbox build` on runc against buildah, which keeps its layers too and runs its steps in a chroot.
func BenchmarkBuild(b *testing.B) {
	testenv.NeedRoot(b)
	programs, context, scratch := testenv.TempDir(b), testenv.TempDir(b), testenv.TempDir(b)
	for _, name := range []string{"sandbox", "sandbox-agent"} {
		require.NoError(b,
			gobuild.Build(b.Context(), "github.com/sandbox/sandbox/cmd/"+name, filepath.Join(programs, name), false))
	}
	require.NoError(b, os.Rename(newRootfs(b), filepath.Join(context, "rootfs")))
	require.NoError(b, os.Rename(manyFiles(b, sized(1000, 1)), filepath.Join(context, "source")))
	require.NoError(b, os.WriteFile(filepath.Join(context, "Dockerfile"), []byte(dockerfile), 0o644))
	b.Setenv("SANDBOX_STATE_DIR", filepath.Join(scratch, "ours"))
	ours := []string{filepath.Join(programs, "sandbox"), "build", "--provider=runc"}
	theirs := []string{
		"buildah", "--root", scratch + "/root", "--runroot", scratch + "/run", "--storage-driver=overlay", "build",
		"--isolation=chroot", "--layers", "--pull=never", "--ulimit=nofile=1024:1024", "--ulimit=nproc=1024:1024",
	}
	building := func(command []string, first func() string) benchSide {
		return always(func() {
			runOnHost(b, command[0], slices.Concat(command[1:], []string{"-t=app", "--build-arg=FIRST=" + first(), context})...)
		})
	}
	b.Run("changed", func(b *testing.B) {
		comparedWith("buildah").atMost(1).compare(b, building(ours, rand.Text), building(theirs, rand.Text))
	})
	b.Run("unchanged", func(b *testing.B) {
		same := func() string { return "same" }
		comparedWith("buildah").faster(5).compare(b, building(ours, same), building(theirs, same))
	})
}

// copyingContext returns a side that builds an image of a context.
func (e engine) copyingContext(dir string) benchSide {
	return always(func() {
		_, err := build.Build(e.b.Context(), e.manager, build.Options{
			Name: "app", Context: dir, Dockerfile: []byte("FROM scratch\nCOPY . /"), NoCache: true,
		})
		require.NoError(e.b, err)
	})
}

// largeContext returns a directory with a hundred files for each mebibyte, and one file of that size.
func largeContext(b *testing.B, mebibytes int) string {
	dir := manyFiles(b, 100*mebibytes)
	large, err := os.Create(filepath.Join(dir, "large"))
	require.NoError(b, err)
	defer large.Close()
	copyExactly(b, large, rand.Reader, mebibytes*mebibyte)
	return dir
}
