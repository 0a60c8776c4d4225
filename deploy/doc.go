// Package deploy has only tests, which give each file here to the tool that reads it.
package deploy
