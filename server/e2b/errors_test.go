package e2b

import (
	"fmt"
	"net/http"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/sandbox/sandbox"
)

func TestAMessageHasNoPackagePrefix(t *testing.T) {
	failure, _ := classify(fmt.Errorf("start: %w: %w", sandbox.ErrDead, sandbox.ErrOutOfMemory))
	assert.Equal(t, &apiError{Code: http.StatusBadGateway, Message: "start: the sandbox died: out of memory"}, failure)
}
