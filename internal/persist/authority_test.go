package persist

import (
	"errors"
	"io/fs"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/internal/proto/cabundle"
	"github.com/sandbox/sandbox/provider"
)

// A treeText lists what it is given, as "path=contents".
type treeText []string

func (w *treeText) Entry(e provider.Entry) error {
	*w = append(*w, e.Path+"="+e.SameAs)
	return nil
}

func (w *treeText) Data(p []byte) error {
	(*w)[len(*w)-1] += string(p)
	return nil
}

func (w *treeText) Hole(int64) error { return w.Data([]byte("_")) }

func TestASaveLosesNothingWithTheAuthority(t *testing.T) {
	identity, err := egress.NewIdentity()
	require.NoError(t, err)
	authority, err := cabundle.NewAuthority(identity.Certificate(), "id")
	require.NoError(t, err)
	added, err := authority.AddTo(provider.Entry{Path: "/etc/ssl/bundle", Mode: 0o644}, []byte("roots\n"), true)
	require.NoError(t, err)
	marked, alone := string(added), string(authority.PEM())
	bundle := provider.Entry{Path: "etc/ssl/bundle", Mode: 0o644}
	file := func(name string) provider.Entry { return provider.Entry{Path: name, Mode: 0o644} }
	agentsDir := provider.Entry{Path: "etc/firefox", Mode: fs.ModeDir | 0o755, ModTime: cabundle.AddedDirTime}
	large := strings.Repeat("x", cabundle.MaxStoreSize)

	// Each input has entries, their contents, and holes as numbers.
	for name, c := range map[string]struct {
		input []any
		want  treeText
	}{
		"a store that was only added to": {[]any{bundle, marked[:9], marked[9:]}, nil},
		"one that the guest changed":     {[]any{bundle, marked, "mine"}, treeText{"etc/ssl/bundle=roots\nmine"}},
		"one with nothing underneath": {
			[]any{provider.Entry{Path: "etc", Mode: fs.ModeDir, Opaque: true}, bundle, marked},
			treeText{"etc=", "etc/ssl/bundle=roots\n"},
		},
		"a hard link to one": {
			[]any{bundle, marked, provider.Entry{Path: "a", SameAs: bundle.Path}, provider.Entry{Path: "b", SameAs: bundle.Path}},
			treeText{"a=roots\n", "b=a"},
		},
		"a hard link to the agent's link": {
			[]any{provider.Entry{Path: "etc/ssl/1.0", Target: cabundle.InDirectory}, provider.Entry{Path: "a", SameAs: "etc/ssl/1.0"}},
			treeText{"a="},
		},
		"what only looks like the agent's": {
			[]any{
				provider.Entry{Path: "etc/opt/link", Target: "sandbox_gateway.conf"},
				provider.Entry{Path: "srv", Mode: agentsDir.Mode, ModTime: agentsDir.ModTime},
			},
			treeText{"etc/opt/link=", "srv="},
		},
		"one that breaks off": {
			[]any{bundle, "ro", provider.Entry{Path: bundle.Path, Omitted: errors.New("I/O")}}, treeText{"etc/ssl/bundle="},
		},
		"the agent's own files": {
			[]any{file(cabundle.Anchor[1:]), alone, provider.Entry{Path: "etc/ssl/1.0", Target: cabundle.InDirectory}, agentsDir},
			nil,
		},
		"the guest's file in its directory": {
			[]any{agentsDir, file("etc/firefox/policies.json"), "{}"}, treeText{"etc/firefox=", "etc/firefox/policies.json={}"},
		},
		"a copy elsewhere":  {[]any{file("home/ca.pem"), alone}, treeText{"home/ca.pem=" + alone}},
		"files of any size": {[]any{bundle, large, "y", file("cacerts"), "a", 1, "b"}, treeText{"etc/ssl/bundle=" + large + "y", "cacerts=a_b"}},
	} {
		var got treeText
		filter := newAuthorityFilter(authority, "/", true, &got)
		for _, item := range c.input {
			switch item := item.(type) {
			case provider.Entry:
				require.NoError(t, filter.Entry(item))
			case string:
				require.NoError(t, filter.Data([]byte(item)))
			default:
				require.NoError(t, filter.Hole(1))
			}
		}
		require.NoError(t, filter.flush())
		assert.True(t, assert.ObjectsAreEqual(c.want, got), "%s: %.200q", name, got)
	}
}
