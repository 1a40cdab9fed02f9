//go:build linux

package netcap

import (
	"context"
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/net/dns/dnsmessage"

	"github.com/sandbox/sandbox/internal/proto/stub"
	"github.com/sandbox/sandbox/internal/proto/wire"
)

func TestTheDirectoryIsBoundedAndNeverWrong(t *testing.T) {
	var table nameTable
	for i := range 3 * maxNames {
		name := fmt.Sprint(i, ".test")
		addr := table.address(name)
		require.True(t, stub.FakeAddresses.Contains(addr) && stub.FakeAddresses.Addr().Less(addr))
		require.Equal(t, name, table.name(addr))
		require.Equal(t, addr, table.address(name))
	}
	require.Len(t, table.names, maxNames)
	require.Len(t, table.addresses, maxNames)
}

func withRecords(records wire.Records) *resolver {
	return &resolver{lookUp: func(context.Context, string, string) (wire.Records, error) { return records, nil }}
}

func ask(t *testing.T, r *resolver, kind dnsmessage.Type, name string, maxSize int) (reply dnsmessage.Message) {
	question := dnsmessage.Question{Name: dnsmessage.MustNewName(name), Type: kind, Class: dnsmessage.ClassINET}
	query, err := (&dnsmessage.Message{Questions: []dnsmessage.Question{question}}).Pack()
	require.NoError(t, err)
	answer, err := r.answer(query, maxSize)
	require.NoError(t, err)
	require.NoError(t, reply.Unpack(answer))
	return reply
}

func TestNamesThatAreLocalByStandardNeverReachTheHost(t *testing.T) {
	r := new(resolver) // a look-up would panic
	assert.Equal(t, &dnsmessage.AResource{A: [4]byte{127, 0, 0, 1}}, ask(t, r, dnsmessage.TypeA, "App.LocalHost.", 512).Answers[0].Body)
	assert.Equal(t, &dnsmessage.AAAAResource{AAAA: [16]byte{15: 1}}, ask(t, r, dnsmessage.TypeAAAA, "localhost.", 512).Answers[0].Body)
	assert.Empty(t, ask(t, r, dnsmessage.TypeTXT, "a.localhost.", 512).Answers)
	assert.Equal(t, dnsmessage.RCodeNameError, ask(t, r, dnsmessage.TypeSRV, "a.invalid.", 512).RCode)
	assert.Empty(t, r.names.names)
	assert.Equal(t, byte(11), ask(t, r, dnsmessage.TypeA, "notlocalhost.", 512).Answers[0].Body.(*dnsmessage.AResource).A[0])
}

func TestALongAnswerIsTruncatedInADatagram(t *testing.T) {
	text := strings.Repeat("x", 600)
	r := withRecords(wire.Records{Texts: []string{text, ""}})
	assert.True(t, ask(t, r, dnsmessage.TypeTXT, "a.test.", maxDatagram).Truncated)
	whole := ask(t, r, dnsmessage.TypeTXT, "a.test.", 1<<16-1)
	require.Len(t, whole.Answers, 2)
	assert.Equal(t, text, strings.Join(whole.Answers[0].Body.(*dnsmessage.TXTResource).TXT, ""))
}

func FuzzAnswer(f *testing.F) {
	f.Add([]byte("\x00\x07\x01\x00\x00\x01\x00\x00\x00\x00\x00\x00\x01a\x04test\x00\x00\x01\x00\x01"))
	f.Fuzz(func(t *testing.T, query []byte) {
		if answer, err := withRecords(wire.Records{Texts: []string{"a"}}).answer(query, maxDatagram); err == nil {
			require.Equal(t, query[:2], answer[:2])
			require.LessOrEqual(t, len(answer), 512)
		}
	})
}
