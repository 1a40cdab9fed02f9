// Package sandbox runs code that nobody has read.
//
// A [Spec] says how strong the boundary must be and what must survive. A
// [Manager] picks the first of its providers that can keep every promise in it
// on this host, or says why none can. It never settles for less.
//
//	m, err := sandbox.Open(ctx, sandbox.Config{Providers: auto.Providers()})
//	...
//	defer m.Close()
//
//	sb, err := m.Create(ctx, sandbox.Spec{Image: "python:3.13-slim"})
//	...
//	defer sb.Close()
//
//	res, err := sb.Exec(ctx, sandbox.Cmd{Args: []string{"python3", "-c", "print(6*7)"}})
//
// This package imports no engine. Package auto lists the local ones, and a
// program that wants only one imports that one.
//
// Everything here is safe for concurrent use, and every zero value is the safe
// choice. A sandbox belongs to the process that created it and dies with it,
// unless [Spec.Outlive] lets it wait for another.
package sandbox
