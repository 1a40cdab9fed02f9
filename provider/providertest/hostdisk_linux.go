package providertest

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"path/filepath"
	"syscall"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
)

// freedSpace checks that the host gets back the space of a file that the guest removes.
func freedSpace(e *env) {
	b := e.create(e.namedWithVolume("freed", sandbox.Filesystem))
	onHost := func() (bytes int64) {
		work := filepath.Join(e.stateDir, "sandboxes", b.Info().ID)
		_ = hostfs.Walk(e.ctx, work, func(_ string, stat *syscall.Stat_t) error { // files come and go
			if stat.Nlink == 1 { // the others are the cache's, such as a microVM's kernel
				bytes += stat.Blocks * 512
			}
			return nil
		})
		return bytes
	}
	b.output(guest("fill", "/v/big", "48"))
	b.output(guest("sync", "/v/big"))
	e.eventually("the host has the file", func() bool { return onHost() >= 48<<20 })
	b.output(guest("remove", "/v/big"))
	b.output(guest("sync", "/v"))
	e.eventually("the host has its space again", func() bool { return onHost() < 16<<20 })
}

// fullHostDisk fills the host's disk while a guest writes, and frees it before the save. It checks that data is lost
// only with an error, and is never corrupted.
func fullHostDisk(e *env) {
	const mebibytes = 48
	disk := testenv.SmallDisk(e, 512<<20)
	m := e.open(e.T, filepath.Join(disk.Dir, "state"))
	sb, err := m.Create(e.ctx, e.withDefaults(e.namedWithVolume("full", sandbox.Filesystem)))
	require.NoError(e, err)
	b := testSandbox{sb, e, sb.Files()}
	b.output(guest("write", "/v/before", "synced"))
	b.output(guest("sync", "/v/before"))

	disk.Fill(e, 16<<20)
	result, err := sb.Exec(e.ctx, guest("fill", "/v/big", fmt.Sprint(mebibytes)))
	wasTold := err != nil || result.ExitCode != 0
	_, _ = sb.Exec(e.ctx, guest("sync", "/v/big")) // the writes fail now, and a careless program would not look
	disk.Free(e)
	if err := sb.Close(); err != nil {
		wasTold = true
	}

	b = e.resume(m, "full", sandbox.Spec{})
	assert.Equal(e, "synced", b.read("/v/before"))
	if !wasTold {
		want := sha256.Sum256(bytes.Repeat([]byte{1}, mebibytes<<20))
		assert.Equal(e, fmt.Sprintf("%x", want), b.output(guest("hash", "/v/big")))
	}
	if kept, err := b.files.ReadFile(e.ctx, "/v/big"); err == nil {
		assert.Equal(e, len(kept), bytes.Count(kept, []byte{1}), "what was kept of the file has no zeros")
	}
}
