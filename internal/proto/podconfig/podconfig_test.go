package podconfig

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestSettingsKeepTheirForm(t *testing.T) {
	const text = `{"version":1,"patience":1000000000,"canary":"192.0.2.1:80","memory":1024,"sharesKernel":true}`
	s := Settings{OwnerTimeout: time.Second, Canary: "192.0.2.1:80", Memory: 1024, SharesKernel: true}
	assert.Equal(t, []string{"/sandbox-agent", "pod", "link", text}, s.Command(Program, "link"))
	parsed, err := ParseSettings(text)
	require.NoError(t, err)
	assert.Equal(t, s, parsed)
}

func TestSettingsThatAreNotUnderstoodAreRefused(t *testing.T) {
	for text, want := range map[string]string{
		`{"patience":"soon","version":2}`: "version 2, and the agent reads 1",
		`{"patience":1}`:                  "version 0",
		`{"version":1,"readOnly":true}`:   `unknown field "readOnly"`,
		`nonsense`:                        "version 0",
	} {
		_, err := ParseSettings(text)
		assert.ErrorContains(t, err, "the agent's image is of another release: ")
		assert.ErrorContains(t, err, want)
	}
}
