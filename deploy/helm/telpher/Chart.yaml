apiVersion: v2
name: telpher
description: One Telpher KV cache on each GPU node
type: application
version: 0.1.0
appVersion: "0.1.0"
