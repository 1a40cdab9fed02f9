//go:build sandbox_hosts && linux

package hosts

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"io"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// The emulated host has no Python, so this is the little of an E2B client that its tests need.

func post(t *testing.T, path string, body []byte, headers ...string) []byte {
	t.Helper()
	request, err := http.NewRequestWithContext(t.Context(), http.MethodPost, "http://127.0.0.1:3000"+path, bytes.NewReader(body))
	require.NoError(t, err)
	request.Header.Set("X-API-Key", sh(t, "cat /var/lib/sandbox/api-key"))
	request.Header.Set("Content-Type", "application/json")
	for pair := range slices.Chunk(headers, 2) {
		request.Header.Set(pair[0], pair[1])
	}
	request.Close = true
	response, err := http.DefaultClient.Do(request)
	require.NoError(t, err)
	defer response.Body.Close()
	answer, err := io.ReadAll(response.Body)
	require.NoError(t, err)
	require.Less(t, response.StatusCode, 300, "%s", answer)
	return answer
}

// A guest is a sandbox of the service.
type guest struct {
	ID    string `json:"sandboxID"`
	Token string `json:"envdAccessToken"`
}

// openGuest connects to a sandbox, or creates one if id is empty.
func openGuest(t *testing.T, id string) (g guest) {
	path, body := "/sandboxes", `{"templateID": "base", "timeout": 3600}`
	if id != "" {
		path, body = path+"/"+id+"/connect", `{"timeout": 3600}`
	}
	require.NoError(t, json.Unmarshal(post(t, path, []byte(body)), &g))
	return g
}

// run runs a shell script, and returns all that it prints.
func (g guest) run(t *testing.T, script string) string {
	message, err := json.Marshal(map[string]any{"process": map[string]any{"cmd": "/bin/sh", "args": []string{"-c", script}}})
	require.NoError(t, err)
	framed := append(binary.BigEndian.AppendUint32([]byte{0}, uint32(len(message))), message...)
	stream := post(t, "/process.Process/Start", framed, "Content-Type", "application/connect+json",
		"E2b-Sandbox-Id", g.ID, "E2b-Sandbox-Port", "49983", "X-Access-Token", g.Token)
	var output []byte
	for len(stream) > 0 {
		end := 5 + binary.BigEndian.Uint32(stream[1:])
		var frame struct {
			Event struct {
				Data struct{ Stdout, Stderr []byte }
			}
			Error any
		}
		require.NoError(t, json.Unmarshal(stream[5:end], &frame))
		require.Nil(t, frame.Error)
		output = slices.Concat(output, frame.Event.Data.Stdout, frame.Event.Data.Stderr)
		stream = stream[end:]
	}
	return strings.TrimSpace(string(output))
}
