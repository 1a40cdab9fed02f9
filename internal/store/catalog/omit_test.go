package catalog

import (
	"errors"
	"io/fs"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/internal/store/merkle"
	"github.com/sandbox/sandbox/internal/store/tree"
	"github.com/sandbox/sandbox/provider"
)

func TestAPathPastALimitCostsNoOther(t *testing.T) {
	faults := map[string]func(provider.TreeWriter) error{
		"a long name": func(w provider.TreeWriter) error {
			name := strings.Repeat("n", tree.MaxName+1)
			return errors.Join(w.Entry(provider.Entry{Path: name, Mode: fs.ModeDir}),
				w.Entry(provider.Entry{Path: name + "/file"}))
		},
		"a long link": func(w provider.TreeWriter) error {
			return w.Entry(provider.Entry{Path: "bad", Mode: fs.ModeSymlink, Target: strings.Repeat("t", 5000)})
		},
		"large attributes": func(w provider.TreeWriter) error {
			xattrs := map[string][]byte{"user.large": make([]byte, 1<<20)}
			return errors.Join(w.Entry(provider.Entry{Path: "bad", Xattrs: xattrs}), w.Data([]byte("contents")))
		},
		"a huge file and a link to it": func(w provider.TreeWriter) error {
			return errors.Join(w.Entry(provider.Entry{Path: "bad"}), w.Data([]byte("start")), w.Hole(1<<60),
				w.Data([]byte("end")),
				w.Entry(provider.Entry{Path: "link", SameAs: "bad"}))
		},
		"a file of too many parts": func(w provider.TreeWriter) error {
			err := w.Entry(provider.Entry{Path: "bad"})
			for i := 0; i <= tree.MaxElements/2 && err == nil; i++ {
				err = errors.Join(w.Data([]byte("x")), w.Hole(1))
			}
			return err
		},
	}
	c, err := New(t.TempDir(), Options{})
	require.NoError(t, err)
	for name, write := range faults {
		t.Run(name, func(t *testing.T) {
			require.NoError(t, c.Do(t.Context(), func(tx *Tx) error {
				b, omitted := tx.NewBuilder(), 0
				b.OnOmit = func(_ string, cause error) {
					omitted++
					assert.ErrorIs(t, cause, provider.ErrLimit)
				}
				require.NoError(t, errors.Join(b.Entry(provider.Entry{Path: ".", Mode: fs.ModeDir}),
					b.Entry(provider.Entry{Path: "a"})))
				require.NoError(t, write(b))
				require.NoError(t, errors.Join(b.Entry(provider.Entry{Path: "z"}), b.Data([]byte("last"))))
				top, err := b.Over(merkle.Node{})
				require.NoError(t, err)
				assert.NotZero(t, omitted)
				assert.Equal(t, []int64{2, int64(len("last"))}, []int64{top.Below.Entries, top.Below.Bytes})
				return nil
			}))
		})
	}
}
