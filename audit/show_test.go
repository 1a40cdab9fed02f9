package audit

import (
	"bytes"
	"reflect"
	"strings"
	"testing"
	"unicode"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/net/html"
)

const hostile = "</td><script>alert(1)</script><img src=x>\x1b[2J\r\n\u202e\u009b'\"&"

// fill puts text in every field.
func fill(v reflect.Value, text string) {
	switch v.Kind() {
	case reflect.String:
		v.SetString(text)
	case reflect.Slice:
		v.Set(reflect.ValueOf([]string{text}))
	case reflect.Struct:
		for _, field := range v.Fields() {
			if field.CanSet() {
				fill(field, text)
			}
		}
	}
}

func hostileBundle(t *testing.T) *bytes.Reader {
	f := newFixture(t, Options{})
	var r Record
	fill(reflect.ValueOf(&r).Elem(), hostile)
	f.append(f.create("a"), r, command("sh", "-c", hostile))
	return bytes.NewReader(f.export("a"))
}

func TestTheTimelineEscapesGuestText(t *testing.T) {
	var out strings.Builder
	require.NoError(t, WriteText(&out, hostileBundle(t), Trust{}))
	summary, timeline, _ := strings.Cut(out.String(), "\n\n")
	assert.Contains(t, summary, "UNTRUSTED")
	assert.Equal(t, 2, strings.Count(timeline, "\n"))
	assert.False(t, strings.ContainsFunc(out.String(), func(r rune) bool { return r != '\n' && !unicode.IsPrint(r) }))
	assert.Contains(t, timeline,
		`allowed command    [sh -c "</td><script>alert(1)</script><img src=x>\x1b[2J\r\n\u202e\u009b'\"&"]`)
}

func TestGuestTextStaysTextInThePage(t *testing.T) {
	var out bytes.Buffer
	require.NoError(t, WriteHTML(&out, hostileBundle(t), trusting(testKey(1))))
	page, err := html.Parse(&out)
	require.NoError(t, err)
	elements, text := map[string]int{}, ""
	for node := range page.Descendants() {
		if node.Type == html.ElementNode {
			elements[node.Data]++
		} else {
			text += node.Data
		}
		for _, attribute := range node.Attr {
			assert.NotContains(t, []string{"src", "href"}, attribute.Key)
		}
	}
	assert.Zero(t, elements["script"]+elements["img"])
	assert.Equal(t, 10, elements["td"])
	assert.Contains(t, text, "<script>alert(1)</script>")
}

func TestNothingIsShownOfABundleThatFails(t *testing.T) {
	var out bytes.Buffer
	require.ErrorIs(t, WriteText(&out, hostileBundle(t), trusting(testKey(2))), ErrUntrusted)
	assert.Empty(t, out.String())
}

func TestAllowlist(t *testing.T) {
	f := newFixture(t, Options{})
	use := func(verdict Verdict, name string) Record {
		return Record{Action: Action{Kind: Secret, Host: "llm.test", Port: 443, Secrets: []string{name}}, Verdict: verdict}
	}
	f.append(f.create("a"),
		connection("llm.test", Allowed), connection("cdn.test", Denied), connection("cdn.test", Allowed),
		connection("evil.test", Denied),
		connection("*.test", Allowed), connection("a.test\n- b.test", Allowed), connection("@all", Denied),
		use(Allowed, "KEY"), use(Denied, "OTHER"))
	proposal, err := Allowlist(bytes.NewReader(f.export("a")), Trust{})
	require.NoError(t, err)
	assert.Equal(t, Proposal{
		Allow: []string{"cdn.test:443", "llm.test:443"}, Secrets: map[string][]string{"KEY": {"llm.test:443"}},
		Denied: []string{"evil.test:443"},
	}, proposal)
}
