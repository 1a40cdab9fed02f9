package main

import (
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/testutil/exampletest"
)

func TestOnTheTaggedEngine(t *testing.T) {
	m, err := sandbox.Open(t.Context(), exampletest.Config(t))
	require.NoError(t, err)
	defer m.Close()
	service, err := newService(t.Context(), m, sandbox.Spec{Image: exampletest.Image(t)})
	require.NoError(t, err)
	post := func(user, body string) (status int, got answer) {
		response := httptest.NewRecorder()
		service.ServeHTTP(response, httptest.NewRequest(http.MethodPost, "/users/"+user+"/run", strings.NewReader(body)))
		if response.Code == http.StatusOK {
			require.NoError(t, json.NewDecoder(response.Body).Decode(&got))
		}
		return response.Code, got
	}

	for _, step := range [][2]string{{"a", "x\nx\n"}, {"b", "x\nx\n"}, {"a", "x\nx\nx\n"}} {
		_, got := post(step[0], `["sh", "-c", "echo x >>log; echo x >>/lost; cat log /lost"]`)
		assert.Equal(t, answer{Stdout: step[1]}, got)
	}
	status, _ := post("not%20a%20name", `["sh"]`)
	assert.Equal(t, http.StatusBadRequest, status)
}
