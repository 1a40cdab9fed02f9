package interpreter_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/gvisor"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/interpreter"
	"github.com/sandbox/sandbox/provider"
)

func BenchmarkOnGVisor(b *testing.B) {
	testenv.NeedRoot(b)
	engine := gvisor.New(gvisor.Options{Binary: testenv.Tool(b, "runsc")})
	sb := create(b, open(b, sandbox.Config{Providers: []provider.Provider{engine}, StateDir: testenv.TempDir(b),
		CacheDir: testenv.CacheDir(b)}), sandbox.Spec{})
	for _, language := range []interpreter.Language{interpreter.Python, interpreter.JavaScript} {
		opts := interpreter.Options{Language: language}
		b.Run(string(language)+"/start", func(b *testing.B) {
			for b.Loop() {
				require.NoError(b, start(b, sb, opts).Close(b.Context()))
			}
		})
		b.Run(string(language)+"/cell", func(b *testing.B) {
			n := start(b, sb, opts)
			for b.Loop() {
				require.Equal(b, "42", n.value(b, "6 * 7"))
			}
		})
	}
}
