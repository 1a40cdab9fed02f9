package objects

import (
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"
)

// Saves at one time each store a copy, and the sweep takes several commits.
func TestASweepKeepsOneOfEachCopy(t *testing.T) {
	dir, live, random := t.TempDir(), map[Ref]bool{}, rand.NewChaCha8([32]byte{})
	var sessions []*Session
	for range 12 {
		s, err := New(dir).Begin(t.Context())
		require.NoError(t, err)
		own := make([]byte, packSize/3)
		_, _ = random.Read(own)
		ref, err := s.Put(own)
		require.NoError(t, err)
		for i := range 200 {
			live[ref] = true
			if i%12 == len(sessions) || i%11 == len(sessions) {
				ref, err = s.Put(fmt.Append(nil, "shared", i))
				require.NoError(t, err)
			}
		}
		_, err = s.Put(fmt.Append(nil, "garbage", len(sessions)))
		require.NoError(t, err)
		sessions = append(sessions, s)
	}
	for _, s := range sessions {
		require.NoError(t, s.Commit())
		s.Close()
	}
	sweeper, err := New(dir).BeginAlone(t.Context())
	require.NoError(t, err)
	_, err = sweeper.Sweep(t.Context(), live)
	sweeper.Close()
	require.NoError(t, err)

	s, err := New(dir).Begin(t.Context())
	require.NoError(t, err)
	defer s.Close()
	for ref := range live {
		_, err := s.Get(ref)
		require.NoError(t, err)
		require.Len(t, s.store.find(ref), 1)
	}
}
