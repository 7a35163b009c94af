from tokenmill.engine.async_llm_engine import AsyncLLMEngine

AsyncLLM = AsyncLLMEngine
