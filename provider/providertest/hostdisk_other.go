//go:build !linux

package providertest

import "github.com/sandbox/sandbox/internal/testutil/testenv"

func freedSpace(e *env) { testenv.Skip(e, "only Linux can measure a sparse file here") }

func fullHostDisk(e *env) { testenv.Skip(e, "only Linux can make a small disk here") }
