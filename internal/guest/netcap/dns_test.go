//go:build linux

package netcap

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestTheDirectoryIsBoundedAndNeverWrong(t *testing.T) {
	var table nameTable
	for i := range 3 * maxNames {
		name := fmt.Sprint(i, ".test")
		addr := table.address(name)
		require.True(t, madeUp.Contains(addr) && guestAddress.Less(addr))
		require.Equal(t, name, table.name(addr))
		require.Equal(t, addr, table.address(name))
	}
	require.Len(t, table.names, maxNames)
	require.Len(t, table.addresses, maxNames)
}

func FuzzAnswer(f *testing.F) {
	f.Add([]byte("\x00\x07\x01\x00\x00\x01\x00\x00\x00\x00\x00\x00\x01a\x04test\x00\x00\x01\x00\x01"))
	f.Fuzz(func(t *testing.T, query []byte) {
		if answer, err := new(nameTable).answer(query); err == nil {
			require.Equal(t, query[:2], answer[:2])
			require.LessOrEqual(t, len(answer), 512)
		}
	})
}
