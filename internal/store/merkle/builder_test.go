package merkle

import (
	"fmt"
	"io/fs"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/internal/store/tree"
	"github.com/sandbox/sandbox/provider"
)

func started(t *testing.T, limits Limits) *Builder {
	b := Forest{Limits: limits}.NewBuilder()
	require.NoError(t, b.Entry(provider.Entry{Path: ".", Mode: fs.ModeDir}))
	return b
}

var roomy = Limits{Entries: 1 << 20, Bytes: 1 << 40}

func TestEachLimitIsNamed(t *testing.T) {
	many := map[string][]byte{}
	for i := range tree.MaxXattrs + 1 {
		many[fmt.Sprint("user.", i)] = nil
	}
	for want, e := range map[string]provider.Entry{
		"a name may have 255 bytes":   {Path: strings.Repeat("n", 256)},
		"target may have 4095 bytes":  {Path: "l", Mode: fs.ModeSymlink, Target: strings.Repeat("t", 4096)},
		"a file may have 1024 attrib": {Path: "f", Xattrs: many},
		"of 768 KiB in all":           {Path: "f", Xattrs: map[string][]byte{"user.a": make([]byte, 768<<10)}},
	} {
		err := started(t, roomy).Entry(e)
		assert.ErrorIs(t, err, provider.ErrLimit)
		assert.ErrorContains(t, err, want)
	}
	b := started(t, Limits{Entries: 2, Bytes: 1 << 40})
	require.NoError(t, b.Entry(provider.Entry{Path: strings.Repeat("n", 255), Mode: fs.ModeSymlink,
		Target: strings.Repeat("t", 4095)}))
	require.NoError(t, b.Entry(provider.Entry{Path: "f"}))
	require.NoError(t, b.Hole(maxFileSize))
	assert.ErrorIs(t, b.Hole(1), provider.ErrLimit)
	assert.ErrorContains(t, b.Entry(provider.Entry{Path: "third"}), "a snapshot may hold 2 files")
}

func TestBuildersShareAnAllowance(t *testing.T) {
	heavy, shared := map[string][]byte{"user.a": make([]byte, 512<<10)}, new(Allowance)
	fill := func(allowance *Allowance) (err error) {
		b := started(t, roomy)
		b.Allowance = allowance
		for i := 0; i < 1200 && err == nil; i++ {
			err = b.Entry(provider.Entry{Path: fmt.Sprint(i), Xattrs: heavy})
		}
		return err
	}
	require.NoError(t, fill(shared))
	require.NoError(t, fill(nil))
	assert.ErrorIs(t, fill(shared), provider.ErrLimit)
}
