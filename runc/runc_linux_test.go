package runc_test

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/provider/providertest"
	"github.com/sandbox/sandbox/runc"
)

func TestConformance(t *testing.T) {
	row := testenv.RowOf("runc")
	providertest.Run(t, providertest.Config{
		Provider: runc.New(runc.Options{}), Features: testenv.RequiredFeatures[row],
		Persistence: testenv.RequiredPersistence[row],
		Observer:    "host", Full: testenv.Full(),
	})
}

func TestConformanceRootless(t *testing.T) {
	testenv.RunRootless(t, TestConformance, testenv.Tool(t, "runc"))
}

func TestARuntimeThatEndsBeforeItReadsItsBundleIsNamed(t *testing.T) {
	testenv.NeedRoot(t)
	binary := filepath.Join(testenv.TempDir(t), "runc")
	script := fmt.Sprintf("#!/bin/sh\ncase \"$*\" in *--bundle*) echo out of order >&2; exit 7; esac\nexec %s \"$@\"\n",
		testenv.Tool(t, "runc"))
	require.NoError(t, os.WriteFile(binary, []byte(script), 0o755))
	spec := sandbox.Spec{Isolation: sandbox.Container, Image: "host"}
	_, err := open(t, runc.Options{Binary: binary}).Create(t.Context(), spec)
	assert.ErrorContains(t, err, "out of order")
}
