package main

import (
	"bytes"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestJSONLosesNoByte(t *testing.T) {
	type inner struct {
		Path string `json:"path"`
	}
	type outer struct {
		inner
		List    []string          `json:"list,omitempty"`
		Items   []*inner          `json:"items,omitempty"`
		Labels  map[string]string `json:"labels,omitempty"`
		Created time.Time         `json:"created,omitzero"`
	}
	for want, value := range map[string]any{
		`{"path":"é�"}`: inner{"é\uFFFD"},
		`[{"path":"caf\ufffd","pathBase64":"Y2Fm6Q=="}]`:                 []inner{{"caf\xe9"}},
		`{"path":"","list":["a","\ufffd"],"listBase64":["YQ==","/w=="]}`: outer{List: []string{"a", "\xff"}},
		`{"path":"\ufffd","pathBase64":"/w==","created":"1970-01-01T00:00:01Z"}`: outer{
			inner: inner{"\xff"}, Created: time.Unix(1, 0).UTC(),
		},
		`{"path":"","items":[null,{"path":"\ufffd","pathBase64":"/g=="}]}`: outer{Items: []*inner{nil, {"\xfe"}}},
		`{"path":"","labels":{"k":"\ufffd","kBase64":"/w=="}}`:             outer{Labels: map[string]string{"k": "\xff"}},
	} {
		for range 2 { // the value itself is not changed
			var got bytes.Buffer
			require.NoError(t, printJSON(&got, value))
			assert.Equal(t, want, strings.Join(strings.Fields(got.String()), ""))
		}
	}
	for _, value := range []any{"\xff", []string{"\xff"}, map[string]int{"\xff": 1}} {
		assert.ErrorContains(t, printJSON(new(bytes.Buffer), value), "not UTF-8")
	}
}
